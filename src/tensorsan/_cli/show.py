"""`tensorsan show`: print a saved report."""

from pathlib import Path
from typing import Annotated

import typer

from tensorsan._cli.options import Verbose
from tensorsan._cli.report_files import HtmlPath, save_and_print, text_stream
from tensorsan._guard.dumps import open_dump
from tensorsan._render.phrases import run_facts
from tensorsan._render.row import Row
from tensorsan._render.terminal import print_rows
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
    status = save_and_print(report, json=None, html=html, verbose=verbose)
    if report.run:
        facts = (Row(fact, "", "aside", prose=True) for fact in run_facts(report.run))
        print_rows([Row(), Row(report.run.command, "ran", "aside"), *facts], text_stream(html))
    raise typer.Exit(status)
