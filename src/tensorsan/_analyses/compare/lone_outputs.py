"""Accounts for the outputs that only one of two runs gives."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tensorsan._analyses.compare import printed, wording
from tensorsan._analyses.compare.first_sight import listed
from tensorsan._analyses.compare.output_pairs import OutputPairs, Sketched, are_aligned, is_result
from tensorsan._analyses.compare.pairing import Match, Pairing
from tensorsan._report import Unchecked
from tensorsan._trace import thresholds

_SOON = 32
"""In results: how far on from a number that was read an op is looked for that takes it."""
_LARGEST_FACTOR = 1 << 16


def lone_outputs(outputs: OutputPairs, pairing: Pairing) -> Unchecked | None:
    ours, theirs = list[Sketched](), list[Sketched]()
    for one, other in _by_kind_and_step(outputs):
        is_fused = _may_be_fused(one, other)
        if is_fused and not are_aligned(one, other, thresholds.LEAST_DIFFERENCE):
            why = "the reference splits or joins these weights, and gives them other values, or in another order"
            return Unchecked(f"the program's {listed(one)}", why)
        if not (is_fused and _add_up_alike(one, other)):
            ours += one
            theirs += other
    ours, theirs = _unexplained(ours, pairing.program), _unexplained(theirs, pairing.reference)
    if ours and theirs:
        return Unchecked(f"the program's {listed(ours)}", f"the reference has none of that size, but {listed(theirs)}")
    name, match, left = ("program", pairing.program, ours) if ours else ("reference", pairing.reference, theirs)
    if printed.count_numbers(match.side.tape.printed) <= printed.count_numbers(match.other.tape.printed):
        left = [each for each in left if not _steers(each, match)]
    if not left:
        return None
    why = f"only the {name} gives it, {wording.where(left[0].output.place)}; have both give it, or neither"
    return Unchecked(f"the {name}'s {listed(left)}", why)


def _by_kind_and_step(outputs: OutputPairs) -> Iterable[tuple[list[Sketched], list[Sketched]]]:
    groups: dict[tuple[str, int], tuple[list[Sketched], list[Sketched]]] = {}
    for at, side in enumerate((outputs.only_ours, outputs.only_theirs)):
        for each in side:
            groups.setdefault((each.output.kind, each.output.when.step), ([], []))[at].append(each)
    return groups.values()


def _may_be_fused(ours: list[Sketched], theirs: list[Sketched]) -> bool:
    """One run may keep several weights in one. Then a step's gradients, or its updates, add up to the same."""
    sizes = [sum(each.size for each in side) for side in (ours, theirs)]
    return sizes[0] == sizes[1] > 0 and ours[0].output.kind in ("gradient", "update")


def _add_up_alike(ours: list[Sketched], theirs: list[Sketched]) -> bool:
    one, other = (np.array([each.wide for each in side]) for side in (ours, theirs))
    apart = max(abs(one[name].sum() - other[name].sum()) for name in ("total", "magnitude"))
    return bool(apart <= thresholds.LEAST_DISAGREEMENT * math.sqrt(one["squares"].sum() + other["squares"].sum()))


def _unexplained(left: list[Sketched], match: Match) -> list[Sketched]:
    """The results, and whatever else the other run never computed."""

    def counts(each: Sketched) -> bool:
        result, line = each.output.result, each.output.place.frames[-1:]
        is_own = each.output.kind != "value" or each.size > 1 or not line or line[0].user
        return is_own and result >= 0 and not match.is_explained[result] and bool(match.side.epsilon[result])

    return [each for each in left if is_result(each) or counts(each)]


def _steers(each: Sketched, match: Match) -> bool:
    """Whether Python only reads it to go on computing, so that the outputs which follow speak for it."""
    output = each.output
    if output.how != "read" or output.kind != "value":
        return False
    if not match.side.is_float(output.result):
        return True
    value = abs(float(each.wide["total"]))
    later = match.side.results[output.result + 1 : output.result + 1 + _SOON]
    numbers = (abs(number) for result in later for number in result.arguments if isinstance(number, float) and number)
    # A scale is a number that was read, over a whole number such as 127, or the inverse of that.
    ratios = (ratio for number in numbers for ratio in (value / number, value * number))
    is_telling = each.size == 1 and not (value * _LARGEST_FACTOR).is_integer()
    return is_telling and any(r < _LARGEST_FACTOR and math.isclose(r, round(r), rel_tol=1e-12) for r in ratios)
