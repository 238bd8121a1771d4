"""Printing a report: in colour on a terminal, and plain anywhere else."""

import os
from collections.abc import Iterable
from typing import TextIO

from tensorsan._render.report import report_rows
from tensorsan._render.row import Row
from tensorsan._render.text import lay_out, plain_lines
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
_AS_ON_A_TERMINAL = ("FORCE_COLOR", "TTY_COMPATIBLE")


def print_report(report: Report, file: TextIO, *, verbose: bool = False) -> None:
    print_rows(report_rows(report, verbose), file)


def print_rows(rows: Iterable[Row], file: TextIO) -> None:
    # Loading Rich would be a tenth of a scan's time.
    if not file.isatty() and not any(name in os.environ for name in _AS_ON_A_TERMINAL):
        file.writelines(f"{line}\n" for line in plain_lines(rows))
        file.flush()
        return
    from rich.console import COLOR_SYSTEMS, Console
    from rich.style import Style

    console = Console(file=file)
    width = min(console.width, _WIDEST) if console.is_terminal else None
    # Not console.print, which takes 20 s for the 100,000 rows of a large scan.
    colours = None if console.no_color else COLOR_SYSTEMS.get(console.color_system or "")
    styles = {tone: Style.parse(style) for tone, style in _STYLES.items()}
    for line in lay_out(rows, width):
        file.write("".join(styles[tone].render(text, color_system=colours) for text, tone in line) + "\n")
    file.flush()
