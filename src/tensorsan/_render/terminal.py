"""Printing a report: in colour on a terminal, and plain anywhere else."""

from collections.abc import Iterable
from typing import TextIO

from rich.console import Console
from rich.text import Text

from tensorsan._render.row import Row
from tensorsan._render.rows import report_rows
from tensorsan._render.text import lay_out
from tensorsan._report import Report

_STYLES = {
    "plain": "",
    "bad": "bold red",
    "good": "green",
    "doubt": "yellow",
    "place": "cyan",
    "aside": "dim",
    "label": "bold",
    "source": "bold",
}
_WIDEST = 120


def print_report(report: Report, file: TextIO, *, verbose: bool = False) -> None:
    print_rows(report_rows(report, verbose), file)


def print_rows(rows: Iterable[Row], file: TextIO) -> None:
    console = Console(file=file, soft_wrap=True)
    width = min(console.width, _WIDEST) if console.is_terminal else None
    for line in lay_out(rows, width):
        console.print(Text.assemble(*((text, "" if console.no_color else _STYLES[tone]) for text, tone in line)))
