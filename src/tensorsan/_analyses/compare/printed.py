"""Compares the numbers in two programs' texts, which Python may have computed from their tensors."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from tensorsan._analyses.compare.output_pairs import OutputPairs, Sketched
from tensorsan._analyses.compare.side import norm, relative
from tensorsan._report import Note
from tensorsan._trace import thresholds
from tensorsan._trace.results import Array, Output, ResultTape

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
_TIME_OF_DAY = re.compile(r"(?<!\d)\d\d:\d\d:\d\d(?:[.,]\d+)?")
"""Logs are full of them, and it would take two more runs to learn that they vary."""
_WIDTH, _LEAST_ARRAY = 80, 8
AMPLIFICATION = 32
"""How much Python may magnify an error, as a perplexity does that of a loss."""


class _Number(NamedTuple):
    text: str
    value: float
    unit: float
    """That of its last digit; 0 for an integer."""
    line: str
    key: tuple[str, int, int]
    """The words of its line, how many such lines came before, and its position in the line."""


class Apart(NamedTuple):
    """Of the values that Python got from the two programs' tensors."""

    error: float
    distance: float
    """For each element."""


def mismatches(
    one: str, other: str, apart: Apart, *, is_ordered: bool, is_log: bool
) -> Iterator[tuple[_Number, _Number]]:
    """A log also has libraries' warnings and times of day, so only the fractions on lines with the same words count."""
    for ours, theirs in _counterparts(_numbers(one), _numbers(other), is_log) if one != other else ():
        if not is_ordered:
            ours, theirs = (sorted(each, key=lambda number: (number.key[2], number.value)) for each in (ours, theirs))
        fractions = sorted(abs(each.value) for each in ours if each.unit)
        # In an array of float32, the small elements have the rounding errors of the usual ones.
        usual = fractions[len(fractions) // 2] if len(fractions) >= _LEAST_ARRAY else 0.0
        for a, b in zip(ours, theirs, strict=True):
            size = min(abs(a.value), abs(b.value))
            allowed = 1.01 * max(a.unit, b.unit) + AMPLIFICATION * max(apart.error * size, apart.distance)
            allowed += thresholds.LEAST_DISAGREEMENT * max(size, usual)
            if a.text != b.text and not abs(a.value - b.value) <= allowed and (a.unit or not is_log):
                yield a, b


def numbers_in(text: str) -> Iterator[_Number]:
    return (each for line in _numbers(text).values() for each in line)


def count_numbers(text: str) -> int:
    return sum(map(len, _numbers(text).values()))


def on_other_text(ours: str, theirs: str) -> Iterator[Note]:
    for one, other in zip(ours.splitlines(), theirs.splitlines(), strict=False):
        if one != other:
            yield Note(f"the tensors are the same, but {_quoted(one, other, 'prints')}")
            return


def quoted(ours: _Number, theirs: _Number, verb: str) -> str:
    one, other = (each.line if len(each.line) <= _WIDTH else each.text for each in (ours, theirs))
    return _quoted(one, other, verb)


def _quoted(ours: str, theirs: str, verb: str) -> str:
    one, other = (textwrap.shorten(each, _WIDTH) for each in (ours, theirs))
    return f"the program {verb} `{one}` where the reference {verb} `{other}`"


def apart_in_python(program: ResultTape, reference: ResultTape) -> Apart | None:
    """None if Python got no values."""

    def is_read(output: Output) -> bool:
        # What a session of ONNX Runtime returns is in NumPy's arrays.
        return output.how == "read" or (output.kind == "value" and bool(output.place.node))

    if not any(is_read(each) for tape in (program, reference) for each in tape.outputs):
        return None
    with_printed = not _TENSOR.search(program.printed)

    def got(each: Sketched, tape: ResultTape) -> Array:
        output = each.output
        sketch = each.real if output.handed < 0 else tape.sketches[output.handed]
        found: Array = sketch["sums"]
        return found

    error = distance = 0.0
    for ours, theirs, _ in OutputPairs(program, reference).pairs:
        if is_read(ours.output) or (with_printed and ours.output.how == "printed"):
            one, other = got(ours, program), got(theirs, reference)
            apart = float(norm(one - other))
            # A value that is zero but for rounding is wholly off, and counts by its distance.
            if (share := float(relative(apart, norm(one), norm(other)))) < 1 / AMPLIFICATION:
                error = max(error, share)
            distance = max(distance, apart / ours.size**0.5)
    return Apart(error, distance)


def _numbers(text: str) -> dict[str, list[_Number]]:
    """By the words of their lines."""
    found: dict[str, list[_Number]] = {}
    for line in _TIME_OF_DAY.sub("time", _TENSOR.sub("tensor", text)).splitlines():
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
    ours: dict[str, list[_Number]], theirs: dict[str, list[_Number]], only_same_words: bool
) -> Iterator[tuple[list[_Number], list[_Number]]]:
    """Lines with the same words, and then the others in order, if they hold as many numbers."""
    rest = [
        [each for words in one if words not in other for each in one[words]]
        for one, other in ((ours, theirs), (theirs, ours))
    ]
    pairs = [(ours[words], theirs[words]) for words in ours if words in theirs]
    pairs += [] if only_same_words else [(rest[0], rest[1])]
    return (pair for pair in pairs if len(pair[0]) == len(pair[1]))
