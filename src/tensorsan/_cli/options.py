"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tensorsan._errors import TensorsanError
from tensorsan._trace import patterns


def repeated(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=f"{help} May be repeated.")


Verbose = Annotated[
    bool,
    typer.Option("--verbose", "-v", help="Shorten no list, and add the ignored births, the operands and the stack."),
]
Shape = Annotated[
    list[str] | None,
    repeated(
        "--shape",
        "NAME=SHAPE",
        "For a model without --inputs: a seeded input's shape (pixels=1x3x224x224) or a dynamic axis (batch=8).",
    ),
]


def refuse_shape_with_inputs(shape: list[str] | None, inputs: list[Path] | None) -> None:
    if shape and inputs:
        raise TensorsanError("--shape is for seeded inputs, and those of --inputs have their own; give one of the two")


def checked_ignore(ignore: list[str] | None) -> patterns.Suppressions:
    try:
        return patterns.checked(ignore or ())
    except ValueError as error:
        raise TensorsanError(f"--ignore: {error}") from error
