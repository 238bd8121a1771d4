"""A sortable table. Its cells are worded and ranked here, so the page's script only looks them up."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorsan._render.html.scale import LogScale, number, rank
from tensorsan._render.text import printable

T = TypeVar("T", bound=Hashable)

PAGE_ROWS = 15
_DIGITS = re.compile(r"(\d+)")


@dataclass(frozen=True)
class Column:
    title: str
    style: str
    """"name", "word", "prose", "count" or "magnitude"."""
    texts: list[str]
    """Each distinct value once, in ascending order."""
    codes: list[int]
    """For each row, its index in `texts`, which is also its rank."""
    bars: list[int] | None = None
    """For each text, the length of its bar in percent."""


@dataclass(frozen=True)
class Table:
    noun: str
    columns: list[Column]
    tones: list[str]
    """For each row. The rows come in the order in which they are shown at first."""


def table(noun: str, columns: Sequence[Column | None], tones: list[str]) -> Table | None:
    """Columns that are blank throughout are left out."""
    return Table(noun, [column for column in columns if column and any(column.texts)], tones) if tones else None


def column(
    title: str, style: str, values: Sequence[T], spell: Callable[[T], str], key: Callable[[T], Any] | None = None
) -> Column:
    distinct, codes = _ranked(values, key)
    return Column(title, style, [printable(spell(value)) for value in distinct], codes)


def words(title: str, values: Sequence[str | None], style: str = "word") -> Column:
    return column(title, style, [value or "" for value in values], str, _natural)


def counts(title: str, values: Sequence[int]) -> Column:
    return column(title, "count", values, "{:,}".format)


def magnitudes(title: str, values: Sequence[float], scale: LogScale | None = None) -> Column:
    distinct, codes = _ranked(values, rank)
    scale = scale or LogScale.over(distinct)
    bars = [round(100 * scale.share(value)) for value in distinct]
    return Column(title, "magnitude", list(map(number, distinct)), codes, bars)


def _ranked(values: Sequence[T], key: Callable[[T], Any] | None) -> tuple[list[T], list[int]]:
    distinct = sorted(dict.fromkeys(values), key=key or _itself)
    codes = {value: code for code, value in enumerate(distinct)}
    return distinct, [codes[value] for value in values]


def _itself(value: Any) -> Any:
    return value


def _natural(text: str) -> list[str]:
    """Puts layer 2 before layer 10."""
    parts = _DIGITS.split(text.casefold())
    parts[1::2] = [digits.zfill(20) for digits in parts[1::2]]
    return parts
