"""What the page opens with."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensorsan._render import phrases
from tensorsan._render.report import report_rows
from tensorsan._render.scan import doubt_of
from tensorsan._report import Report


@dataclass(frozen=True)
class Tile:
    """One figure, set large."""

    value: str
    label: str
    tone: str = ""


def verdict_line(report: Report) -> str:
    """The terminal's first line."""
    text = next(report_rows(report, verbose=True)).text.removeprefix("tensorsan: ").removeprefix(_counter(report))
    return text if report.findings or report.scan else text[:1].upper() + text[1:]


def _counter(report: Report) -> str:
    return f"[1/{len(report.findings)}] "


def badges(report: Report) -> Iterator[tuple[str, str]]:
    """Each with its tone. A program that failed by itself has no green one, since the rest of it never ran."""
    if report.findings:
        yield "bad", phrases.count(len(report.findings), "finding")
    elif report.program_status:
        yield "doubt", f"ended with status {report.program_status}"
    elif not report.unchecked and (doubt := doubt_of(report)):
        yield "doubt", doubt[0]
    elif not report.unchecked:
        yield "good", "clean"
    if report.unchecked:
        yield "doubt", f"{len(report.unchecked):,} unchecked"
