"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from tensorsan._report import ReportError
from tensorsan._report.atomic import ensure_writable


def _refuse_unwritable(path: Path | None) -> Path | None:
    if path is None:
        return None
    # `--json train.py ...` is a forgotten file name, and would cost the user their script.
    if path.suffix == ".py":
        raise ReportError(f"will not write the report to {path}, a Python file; name the report after --json")
    try:
        ensure_writable(path)
    except OSError as error:
        raise ReportError(f"cannot write the report to {path}: {error.strerror}") from error
    return path


Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Also show the ignored births, the operands and the whole stack.")
]
JsonPath = Annotated[
    Path | None,
    typer.Option(
        "--json", metavar="FILE", help="Write the report as JSON.", callback=_refuse_unwritable, readable=False
    ),
]
