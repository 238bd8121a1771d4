"""`tensorsan show`: print a saved report."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tensorsan._cli.options import HtmlPath, Verbose, save_report
from tensorsan._cli.status import status_of
from tensorsan._render.terminal import print_report
from tensorsan._report import Report


def show(
    path: Annotated[Path, typer.Argument(metavar="REPORT", help="A file that --json wrote.", readable=False)],
    html: HtmlPath = None,
    verbose: Verbose = False,
) -> None:
    """Print a saved report."""
    report = Report.load(path)
    print_report(report, sys.stdout, verbose=verbose)
    save_report(report, json=None, html=html)
    raise typer.Exit(status_of(report))
