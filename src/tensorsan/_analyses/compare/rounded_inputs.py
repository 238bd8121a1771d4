"""Judges what it costs that the program has inputs, weights or buffers only in a narrower format than the reference."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorsan import formats
from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.first_sight import errors_of
from tensorsan._analyses.compare.outcome import Outcome
from tensorsan._analyses.compare.output_pairs import OutputPairs
from tensorsan._analyses.compare.shadow_errors import measure
from tensorsan._analyses.compare.side import Side, norm, relative
from tensorsan._report import Finding, Symptom, Unchecked
from tensorsan._report.comparison import Difference
from tensorsan._trace import thresholds
from tensorsan._trace.results import Array, ResultTape

_EXCESS = 3
"""A healthy model loses about as much by rounding its weights as by rounding its results."""
_LEAP = 4


def judge_rounded_inputs(rounded: ResultTape, exact: ResultTape, program: Sequence[ResultTape], dtype: str) -> Outcome:
    """The first two are runs of the reference. The shadow of the first starts from inputs rounded to `dtype`."""
    epsilon = formats.get(dtype).eps
    if not (cost := _excessive_cost(rounded, exact, program, epsilon)):
        return Outcome()
    side = Side(rounded, widened=True)
    errors = _errors(side, Side(exact, widened=True))
    if (at := _first_leap(side, errors, thresholds.healthy_error("value", epsilon))) is None:
        why = f"it comes from inputs or weights that the program has only in {dtype}; give both runs the same ones"
        return Outcome(unchecked=[Unchecked(f"a difference of {wording.percent(cost)}", why)])
    # Of the rounded inputs that lead to it, the last one to come in is the likeliest.
    behind = (side.results[each] for each in reversed(side.ancestors(at, errors.__getitem__)))
    result, source = side.results[at], next(each for each in behind if not errors[list(each.parents)].any())
    finding = Finding(
        wording.origin_of(result.op, result.place, result.when, exact),
        "lost_precision",
        f"The program has an input of shape {list(source.shape)}, first used {wording.where(source.place)}, only in "
        f"{dtype}. In the reference, that rounding alone puts this line {wording.percent(errors[at])} off.",
        f"Keep that input in {source.dtype}. Casting a module casts its buffers too, such as rotary frequencies.",
        Symptom("difference", f"Inputs in {dtype} put the results {wording.percent(cost)} off the reference"),
        stack=result.place.frames,
        difference=Difference((), (), (wording.shown(source), wording.shown(result, errors[at]))),
    )
    return Outcome([(finding, result.place)])


def _excessive_cost(rounded: ResultTape, exact: ResultTape, program: Sequence[ResultTape], epsilon: float) -> float:
    """0 unless it is well above what the program's ops lose."""
    own: dict[str, float] = {}
    for each in measure(program).values():
        own[each.output.kind] = max(own.get(each.output.kind, 0.0), float(each.errors[0]))
    pairs = OutputPairs(rounded, exact).pairs
    # What follows a flipped choice says nothing of the rounding's size.
    flips = (pair.ours.output.result for pair in pairs if "int" in pair.ours.output.dtype and pair.wide_error)
    end = min(flips, default=len(rounded.results))
    costs = errors_of([pair for pair in pairs if pair.ours.output.result < end] or pairs, widened=True)
    allowed = {kind: max(_EXCESS * own.get(kind, 0), thresholds.healthy_error(kind, epsilon) / 2) for kind, _ in costs}
    return max((cost for kind, cost in costs if cost > allowed[kind]), default=0.0)


def _errors(one: Side, other: Side) -> Array:
    """Of each result, until a flipped choice sends the runs different ways."""
    same = [a.op == b.op and a.shape == b.shape for a, b in zip(one.results, other.results, strict=False)]
    shared = slice([*same, False].index(False))
    return relative(norm(one.sums(shared) - other.sums(shared)), one.norm[shared], other.norm[shared])


def _first_leap(side: Side, errors: Array, healthy: float) -> int | None:
    for at in np.flatnonzero(errors > healthy).tolist():
        result = side.results[at]
        tells = side.is_float(at) and side.size[at] > 1 and result.when.phase == "forward"
        if tells and errors[at] > _LEAP * max(errors[list(result.parents)], default=np.inf):
            return int(at)
    return None
