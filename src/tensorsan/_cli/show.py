"""`tensorsan show`: print a saved report."""

from pathlib import Path
from typing import Annotated

import typer

from tensorsan._cli.options import Verbose
from tensorsan._cli.report_files import HtmlPath, save_and_print
from tensorsan._guard.dumps import open_dump
from tensorsan._report import Report

USAGE = "REPORT"


def show(
    path: Annotated[Path, typer.Argument(metavar="REPORT", hidden=True, readable=False)],
    html: HtmlPath = None,
    verbose: Verbose = False,
) -> None:
    """Print a saved report.

    REPORT is a file that --json wrote, or the folder of a guard's dump.

    Exits with 3 if it has a finding; else with 2 if it is incomplete.
    """
    report = open_dump(path) if path.is_dir() else Report.load(path)
    raise typer.Exit(save_and_print(report, json=None, html=html, verbose=verbose))
