"""Compares the numbers in the text that two programs print, which Python may have computed from their tensors."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from tensorsan._analyses.compare.output_pairs import OutputPairs, Sketched
from tensorsan._analyses.compare.side import norm, relative
from tensorsan._report import Note, Unchecked
from tensorsan._trace import thresholds
from tensorsan._trace.results import Array, ResultTape

_TENSOR = re.compile(r"(?:tensor\(|\b(?![Aa]rray\()\w+\(\[)[^)]*\)")
"""PyTorch's text for a tensor, whose values are compared already."""
_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:\d+(?:,\d{3})*\.?(?P<decimals>\d*))(?:e(?P<exponent>[-+]?\d{1,3}))?(?!\w|\.\d)|\b(?:nan|inf)\b",
    re.IGNORECASE,
)
_MEASURE = re.compile(
    r" ?(?:[mnuµ]?s|secs?|(?:milli)?seconds?|min(?:utes?)?|[kmgt]i?b|bytes|bits?|\w+/s(?:ec)?)\b", re.IGNORECASE
)
"""After a time, a rate or a size, in which two programs are meant to differ."""
_AMPLIFICATION = 32
"""How much Python may magnify an error, as a perplexity does that of a loss."""


class _Number(NamedTuple):
    text: str
    value: float
    unit: float
    """That of its last digit; 0 for an integer."""
    line: str
    key: tuple[str, int, int]
    """The words of its line, how many such lines came before, and its position in the line."""


class Mismatch(NamedTuple):
    ours: _Number
    theirs: _Number

    def unchecked(self) -> Unchecked:
        why = (
            f"the tensors agree, but {_quoted(self.ours.line, self.theirs.line)}. Python's own arithmetic is not "
            "recorded: compute the number with tensors to get its line, or print the same in both if it is no result"
        )
        return Unchecked(f"the printed number {self.ours.text}", why)


def mismatches(program: ResultTape, reference: ResultTape, texts: tuple[str, str]) -> list[Mismatch]:
    """The numbers that are further apart than the values which the programs read can explain."""
    if texts[0] == texts[1] or not any(each.how == "read" for tape in (program, reference) for each in tape.outputs):
        return []
    error, distance = _apart_in_python(program, reference, with_printed=not _TENSOR.search(texts[0]))

    def differ(ours: list[_Number], theirs: list[_Number]) -> Iterator[Mismatch]:
        for one, other in zip(ours, theirs, strict=True):
            size = min(abs(one.value), abs(other.value))
            allowed = 1.01 * max(one.unit, other.unit) + _AMPLIFICATION * max(error * size, distance)
            if (
                one.text != other.text
                and not abs(one.value - other.value) <= allowed + thresholds.LEAST_DISAGREEMENT * size
            ):
                yield Mismatch(one, other)

    found: list[Mismatch] = []
    for ours, theirs in _counterparts(*map(_numbers, texts)):
        # Several processes print in no fixed order.
        if program.rank is not None or not (program.is_ordered and reference.is_ordered):
            ours, theirs = (sorted(each, key=lambda number: (number.key[2], number.value)) for each in (ours, theirs))
        found += differ(ours, theirs)
    return found


def repeated(found: list[Mismatch], first: tuple[str, str], second: tuple[str, str]) -> Iterator[Mismatch]:
    """Those that two plain runs of each program print alike, unlike a clock or a process id."""
    ours, theirs = (_steady(*texts) for texts in zip(first, second, strict=True))
    return (each for each in found if each.ours.key in ours and each.theirs.key in theirs)


def count_numbers(text: str) -> int:
    return sum(map(len, _numbers(text).values()))


def on_other_text(ours: str, theirs: str) -> Iterator[Note]:
    for one, other in zip(ours.splitlines(), theirs.splitlines(), strict=False):
        if one != other:
            yield Note(f"the tensors are the same, but {_quoted(one, other)}")
            return


def _quoted(ours: str, theirs: str) -> str:
    return (
        f"the program prints `{textwrap.shorten(ours, 80)}` where the reference prints `{textwrap.shorten(theirs, 80)}`"
    )


def _apart_in_python(program: ResultTape, reference: ResultTape, *, with_printed: bool) -> tuple[float, float]:
    """The largest error and the largest distance for each element, of the values that Python got."""

    def got(each: Sketched, tape: ResultTape) -> Array:
        output = each.output
        sketch = each.real if output.handed < 0 else tape.sketches[output.handed]
        found: Array = sketch["sums"]
        return found

    error = distance = 0.0
    for ours, theirs in OutputPairs(program, reference).pairs:
        if ours.output.how == "read" or (with_printed and ours.output.how == "printed"):
            one, other = got(ours, program), got(theirs, reference)
            apart = float(norm(one - other))
            # A value that is zero but for rounding is wholly off, and counts by its distance.
            if (share := float(relative(apart, norm(one), norm(other)))) < 1 / _AMPLIFICATION:
                error = max(error, share)
            distance = max(distance, apart / ours.size**0.5)
    return error, distance


def _numbers(text: str) -> dict[str, list[_Number]]:
    """By the words of their lines."""
    found: dict[str, list[_Number]] = {}
    for line in _TENSOR.sub("tensor", text).splitlines():
        if matches := [each for each in _NUMBER.finditer(line) if not _MEASURE.match(line, each.end())]:
            words = " ".join(re.findall(r"[^\W\d]+|#", _NUMBER.sub("#", line))) + f" {len(matches)}"
            numbers = found.setdefault(words, [])
            turn = len(numbers) // len(matches)
            numbers += (_number(each, line, (words, turn, at)) for at, each in enumerate(matches))
    return found


def _number(match: re.Match[str], line: str, key: tuple[str, int, int]) -> _Number:
    decimals, exponent = match["decimals"] or "", match["exponent"] or ""
    unit = float(f"1e{int(exponent or 0) - len(decimals)}") if decimals or exponent else 0.0
    return _Number(match[0], float(match[0].replace(",", "")), unit, line, key)


def _counterparts(
    ours: dict[str, list[_Number]], theirs: dict[str, list[_Number]]
) -> Iterator[tuple[list[_Number], list[_Number]]]:
    """Lines with the same words, and then the others in order, if they hold as many numbers."""
    rest = [
        [each for words in one if words not in other for each in one[words]]
        for one, other in ((ours, theirs), (theirs, ours))
    ]
    pairs = [*((ours[words], theirs[words]) for words in ours if words in theirs), (rest[0], rest[1])]
    return (pair for pair in pairs if len(pair[0]) == len(pair[1]))


def _steady(first: str, second: str) -> set[tuple[str, int, int]]:
    one, other = (
        {(each.key, each.text) for line in _numbers(text).values() for each in line} for text in (first, second)
    )
    return {key for key, _ in one & other}
