"""A row of the terminal report, which knows nothing of colour or width."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tensorsan._invocation import has_flags

Tone = Literal["plain", "bad", "good", "doubt", "place", "aside"]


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


def hint(text: str) -> str:
    """What a flag would show, in brackets. The API has no flags, and its report holds everything."""
    return f" ({text})" if has_flags() else ""


def shortened(rows: Sequence[Row], most: int, verbose: bool) -> Iterator[Row]:
    """The first few rows and a count of the rest, unless `verbose`."""
    yield from rows if verbose else rows[:most]
    if not verbose and len(rows) > most:
        yield Row(f"and {len(rows) - most:,} more{hint('--verbose lists them')}", "", "aside")
