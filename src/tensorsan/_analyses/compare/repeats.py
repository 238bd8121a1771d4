"""Judges two runs of one program, which should be the same to the bit."""

from __future__ import annotations

import numpy as np

from tensorsan._analyses.compare import wording
from tensorsan._analyses.compare.first_sight import at_first_sight
from tensorsan._analyses.compare.outcome import Outcome, curve_of
from tensorsan._analyses.compare.output_pairs import OutputPairs, Pair
from tensorsan._analyses.compare.side import Side, norm, relative
from tensorsan._analyses.compare.wording import by_line, percent, shown, where
from tensorsan._render.op_names import op_name, op_subject
from tensorsan._report import Finding
from tensorsan._report.comparison import Difference
from tensorsan._trace.results import Kind, ResultTape

_DETERMINISTIC = (
    "Call torch.use_deterministic_algorithms(True), which picks a kernel that repeats or names the op that has none."
)


def judge_repeats(second: ResultTape, first: ResultTape) -> Outcome:
    outcome = at_first_sight(second, first)
    if outcome.identical or outcome.is_refused:
        return outcome
    side, other = Side(second, widened=False), Side(first, widened=False)
    ours, theirs = side.field("fingerprint"), other.field("fingerprint")
    # Threads may interleave their ops in any order.
    in_step = [each.op for each in side.results] == [each.op for each in other.results]
    repeats = ours == theirs if in_step else np.isin(ours, theirs)
    outputs = OutputPairs(second, first)
    pair = next((each for each in outputs.pairs if not each.is_identical), None)
    if pair is None and not (outputs.only_ours or outputs.only_theirs):
        return outcome
    if pair is None:
        return outcome.refuse("the two runs gave out different numbers of values, so they took different paths")
    at = side.ancestors(pair.ours.output.result, lambda each: not repeats[each])[0]
    result = side.results[at]
    twin = at if at < len(other) and other.results[at].op == result.op else None
    if why := _different_input(side, at, other, twin):
        return outcome.refuse(why)
    outcome.findings.append((_finding(side, at, other, twin, pair), result.place))
    shared = min(len(side), len(other))
    errors = np.zeros(len(side))
    for position in np.flatnonzero(~repeats[:shared] & (side.size[:shared] == other.size[:shared])).tolist():
        errors[position] = _error(side, position, other)
    outcome.curve = curve_of(side.results, side.epsilon > 0, errors, np.zeros(len(side)), at)
    return outcome


def _error(side: Side, at: int, other: Side) -> float:
    return float(relative(norm(side.sums(at) - other.sums(at)), side.norm[at], other.norm[at]))


def _different_input(side: Side, at: int, other: Side, twin: int | None) -> str | None:
    result = side.results[at]
    if result.kind is Kind.RANDOM or result.op == "aten.multinomial":
        return (
            f"the runs draw different random numbers, first in {op_name(result.op)} {where(result.place)}; set a "
            "seed before that"
        )
    if result.kind is Kind.INPUT:
        what = f"a {result.dtype} input of shape {list(result.shape)}, first used {where(result.place)}"
        return f"the runs read different data: {what}; seed whatever makes it, and keep no state between runs"
    if twin is not None and other.results[twin].arguments != result.arguments:
        numbers = f"{result.arguments} in one run and {other.results[twin].arguments} in the other"
        return f"the runs read different data: {op_name(result.op)} {where(result.place)} is given {numbers}"
    return None


def _finding(side: Side, at: int, other: Side, twin: int | None, pair: Pair) -> Finding:
    result = side.results[at]
    error = _error(side, at, other) if twin is not None and side.size[at] == other.size[at] else None
    explanation, fix = (
        f"{op_subject(result.op)} gave different bits in two runs, from operands that were the same to the bit.",
        _DETERMINISTIC,
    )
    if result.kind is Kind.UNINITIALIZED:
        explanation, fix = (
            "This line reads memory that nothing has written.",
            "Make the tensor with zeros, and not with empty.",
        )
    elif twin is None:
        explanation = (
            f"The first run did not run {op_name(result.op)} at this point, so the program's own code took "
            "another path."
        )
        fix = "Look for the order of a set, a clock or an unseeded generator in what leads to this line."
    elif not result.op.startswith("aten."):
        fix = "Look in this kernel for atomic sums, a race, or memory that it reads before writing."
    difference = Difference(
        agreed=by_line(shown(side.results[each], 0.0) for each in sorted(result.parents)),
        program=(shown(result, error),),
    )
    off = f"{wording.name_of(pair.ours.output)} differs by {percent(pair.real_error)} between two runs"
    origin = wording.origin_of(result.op, result.place, result.when, side.tape)
    symptom = wording.symptom_of(pair.ours.output, off, side.tape)
    return Finding(
        origin, "nondeterminism", explanation, fix, symptom, stack=result.place.frames, difference=difference
    )
