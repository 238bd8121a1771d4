"""The options that give an ONNX model its inputs."""

from pathlib import Path
from typing import Annotated

import typer

from tensorsan._errors import TensorsanError

Shape = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=SHAPE",
        help="For seeded inputs: an input's shape (pixels=1x3x224x224) or a dynamic axis (batch=8). May be repeated.",
    ),
]


def refuse_shape_with_inputs(shape: list[str] | None, inputs: Path | list[Path] | None) -> None:
    if shape and inputs:
        raise TensorsanError("--shape is for seeded inputs, and those of --inputs have their own; give one of the two")
