"""The lines at which two runs part, for a finding of `compare`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorsan._render import phrases
from tensorsan._render.op_names import op_label
from tensorsan._render.row import Row, hint, section
from tensorsan._report.comparison import Computed, Difference

_MOST_LINES = 7
_MOST_OPS = 4


@dataclass(frozen=True)
class Line:
    """The results that one line or node computed in a row."""

    place: str
    source: str
    facts: str


def difference_rows(difference: Difference, verbose: bool) -> Iterator[Row]:
    for label, results in sides(difference).items():
        yield from section(label, _side_rows(lines(results), verbose))
    if difference.how:
        yield Row(difference.how, "differs", prose=True)
    if difference.proof:
        yield Row(difference.proof, "proof", prose=True)


def sides(difference: Difference) -> dict[str, tuple[Computed, ...]]:
    """One result with nothing beside it is the origin, which has been shown."""
    found = {"agreed": difference.agreed, "program": difference.program, "reference": difference.reference}
    is_only_origin = len(difference.program) == 1 and not (difference.agreed or difference.reference)
    return {} if is_only_origin else {label: results for label, results in found.items() if results}


def lines(results: Sequence[Computed]) -> list[Line]:
    groups = itertools.groupby(results, lambda each: (each.file, each.line, each.node, each.module, each.phase))
    return [_line(list(group)) for _, group in groups]


def line_rows(line: Line) -> Iterator[Row]:
    if line.place:
        yield Row(line.place, tone="place", source=line.source)
    if line.facts:
        yield Row(f"  {line.facts}" if line.place else line.facts, tone="aside" if line.place else "plain")


def _line(results: list[Computed]) -> Line:
    last = results[-1]
    ops = list(dict.fromkeys(op_label(each.op) for each in results if each.op))
    named = phrases.join(*(ops if len(ops) <= _MOST_OPS else [ops[0], "...", *ops[2 - _MOST_OPS :]]))
    place = phrases.place(last.file, last.line)
    owner = phrases.module(last.module)
    if last.node:
        place = phrases.join(place, f"node {last.node}")
        owner = None if "/" in last.node else owner
    facts = phrases.join(
        " in ".join(filter(None, (named, owner))),
        None if last.phase == "forward" else last.phase,
        f"step {last.step}" if last.step else None,
        f"{last.dtype} {list(last.shape)}" if last.dtype and last.shape else last.dtype,
        None if last.error is None else phrases.distance(last.error),
    )
    return Line(place, last.source, facts)


def _side_rows(all_lines: list[Line], verbose: bool) -> Iterator[Row]:
    """The first line follows the agreement and the last is the disagreement, so the middle is what is left out."""
    hidden = 0 if verbose or len(all_lines) <= _MOST_LINES + 1 else len(all_lines) - _MOST_LINES
    for index, line in enumerate(all_lines):
        if hidden and index == 1:
            yield Row(f"... {phrases.count(hidden, 'more line')}{hint('--verbose lists them')}", tone="aside")
        if not 1 <= index <= hidden:
            yield from line_rows(line)
