"""A row of the terminal report, which knows nothing of colour or width, and the rows that every report ends with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tensorsan._render import phrases
from tensorsan._report import Report

Tone = Literal["plain", "bad", "good", "doubt", "place", "aside"]

_MOST_NOTES = 8


@dataclass(frozen=True)
class Row:
    """One line. With no `label` it starts at the margin; with an empty one it continues the row above."""

    text: str = ""
    label: str | None = None
    tone: Tone = "plain"
    source: str = ""
    """Code to show after the text."""
    prose: bool = False
    """Whether it may be folded to fit a terminal. Paths and commands never are, so that they can be copied."""


def section(label: str, rows: Iterable[Row]) -> Iterator[Row]:
    """The rows under one label."""
    for index, row in enumerate(rows):
        yield replace(row, label="" if index else label)


def notes(label: str, texts: Sequence[str], verbose: bool, tone: Tone = "doubt") -> Iterator[Row]:
    """A row for each text, or for the first few and a count of the rest."""
    shown = texts if verbose else texts[:_MOST_NOTES]
    for text in shown:
        yield Row(text, label, tone, prose=True)
    if len(shown) < len(texts):
        yield Row(f"and {len(texts) - len(shown):,} more (--verbose lists them)", "", "aside")


def caveat_rows(report: Report, verbose: bool) -> Iterator[Row]:
    """What was not checked, the warnings, and if `verbose` the ignored births."""
    yield from notes("unchecked", [f"{part.what}: {part.why}" for part in report.unchecked], verbose)
    warnings = [phrases.join(note.what, note.tensor, phrases.place(note.file, note.line)) for note in report.warnings]
    yield from notes("warning", warnings, verbose)
    if verbose:
        for birth in report.ignored:
            times = f"{birth.count:,} times" if birth.count > 1 else None
            where = phrases.join(phrases.place(birth.file, birth.line), birth.op, phrases.owner(birth), times)
            yield Row(f"{where}: {birth.reason}", "ignored", "aside")
