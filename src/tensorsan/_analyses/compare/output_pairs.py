"""Pairs the outputs of two runs, and says how far apart each pair is and how much of that rounding explains."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorsan._analyses.compare.nearest import nearest
from tensorsan._analyses.compare.pairing import Pairing
from tensorsan._analyses.compare.side import FLOAT32_EPSILON, Side, norm, relative
from tensorsan._analyses.compare.weights import Alignment, alignment_of, paired_weights, transposed_weights
from tensorsan._trace import thresholds
from tensorsan._trace.results import OUTSIDE, Array, Output, ResultTape

KINDS = "value", "loss", "gradient", "update"


class Sketched(NamedTuple):
    output: Output
    real: np.void
    wide: np.void
    alignment: Alignment | None = None

    @property
    def size(self) -> int:
        return math.prod(self.output.shape)


class Pair(NamedTuple):
    ours: Sketched
    theirs: Sketched
    is_transposed: bool = False
    """Whether it belongs to a weight whose elements the two runs keep in different orders."""

    @property
    def is_identical(self) -> bool:
        one, other = self.ours, self.theirs
        return bool(one.real["fingerprint"] == other.real["fingerprint"] and one.output.dtype == other.output.dtype)

    @property
    def real_error(self) -> float:
        return self._error(self.ours.real, self.theirs.real)

    @property
    def wide_error(self) -> float:
        return self._error(self.ours.wide, self.theirs.wide)

    def size_of_error(self, *, widened: bool) -> float:
        """For the report. Where the order differs, only the totals can be subtracted, which is a rough estimate."""
        if not self.is_transposed:
            return self.wide_error if widened else self.real_error
        ours, theirs = (each.wide if widened else each.real for each in (self.ours, self.theirs))
        return float(relative(abs(ours["total"] - theirs["total"]), norm(ours["sums"]), norm(theirs["sums"])))

    def _error(self, ours: np.void, theirs: np.void) -> float:
        sums = ours["sums"]
        if self.ours.output.kind == "loss" and (factor := _power_of_two(ours["total"], theirs["total"])):
            # A loss scale is no difference, and the gradients show whether it was taken out again.
            sums = sums / factor
        # The squares of tiny numbers underflow.
        unit = max(np.abs(sums).max(), np.abs(theirs["sums"]).max()) or 1.0
        sums, others = sums / unit, theirs["sums"] / unit
        error = float(relative(norm(sums - others), norm(others) or norm(sums), 0.0))
        if ours["skipped"] > ours["nan"] + ours["inf"] and ours["fingerprint"] != theirs["fingerprint"]:
            # A loss or a gradient that is too large to sketch.
            error = max(error, 1.0)
        dtype = self.ours.output.dtype
        if "int" in dtype and "int" in self.theirs.output.dtype and ours["fingerprint"] != theirs["fingerprint"]:
            # Integers do not round, so one wrong token among many large ones counts.
            error = max(error, thresholds.MOST_ERROR_OF_REARRANGED)
        return error if ours["skipped"] == theirs["skipped"] and not math.isnan(error) else max(1.0, error)


class OutputPairs:
    def __init__(self, program: ResultTape, reference: ResultTape) -> None:
        self.pairs: list[Pair] = []
        self.only_ours: list[Sketched] = []
        self.only_theirs: list[Sketched] = []
        self.is_reordered = False
        """Whether values were paired that the two runs give out in another order."""
        self._is_ordered = program.is_ordered and reference.is_ordered
        self.weights = paired_weights(program, reference)
        transposed = transposed_weights(program, reference, self.weights)
        both = self.weights | transposed
        weights = both, {slot: slot for slot in both.values()}
        ours, theirs = _grouped(_that_matter(program, reference), weights)
        for key in ours | theirs:
            self._pair(ours.get(key, []), theirs.get(key, []))
        self.pairs = [pair._replace(is_transposed=pair.ours.output.weight in transposed) for pair in self.pairs]
        order = {id(output): position for position, output in enumerate(program.outputs)}
        self.pairs.sort(key=lambda pair: (pair.ours.output.result, order[id(pair.ours.output)]))

    def _pair(self, ours: list[Sketched], theirs: list[Sketched]) -> None:
        kind = (ours or theirs)[0].output.kind
        if kind == "loss" and len(ours) != len(theirs):
            # One side splits its batches, and only the gradients add up to the same.
            return
        in_order = list(map(Pair, ours, theirs))
        is_shown = kind == "value" and all(each.output.how == "printed" or each.size == 1 for each in (*ours, *theirs))
        keeps_order = (is_shown and self._is_ordered) or all(
            pair.wide_error < thresholds.NEAR_MISS / 10 for pair in in_order
        )
        if len(ours) == len(theirs) and keeps_order:
            self.pairs += in_order
            return
        # The order may differ, or one side may give out more. What is left after the near ones pairs in order.
        if ours and theirs:
            sums = [np.array([each.wide["sums"] for each in side]) for side in (ours, theirs)]
            (there, apart), (back, _) = nearest(*sums), nearest(*sums[::-1])
            # Single numbers lie near each other by chance.
            limit = (
                thresholds.NEAR_MISS if ours[0].size >= 8 or len(ours) != len(theirs) else thresholds.LEAST_DIFFERENCE
            )
            near = (back[there] == np.arange(len(ours))) & (apart <= limit * norm(sums[0]))
            self.pairs += [Pair(ours[at], theirs[there[at]]) for at in np.flatnonzero(near)]
            self.is_reordered |= kind == "value" and self._is_ordered and bool((np.diff(there[near]) < 0).any())
            taken = set(there[near].tolist())
            ours = [each for each, is_near in zip(ours, near, strict=True) if not is_near]
            theirs = [each for at, each in enumerate(theirs) if at not in taken]
        if kind == "value" and len(ours) != len(theirs) and (ours or theirs)[0].size > 1:
            # What one side hands over on the way, such as its input to another library, comes before its result.
            ours, theirs = ours[::-1], theirs[::-1]
        self.pairs += map(Pair, ours, theirs)
        self.only_ours += ours[len(theirs) :]
        self.only_theirs += theirs[len(ours) :]


def tolerance_of(pair: Pair, pairing: Pairing, *, with_coarse: bool = True) -> float:
    """The relative error that rounding explains. `with_coarse` counts the rounding that no shadow undid."""
    sides = (pair.ours, pairing.program), (pair.theirs, pairing.reference)
    epsilons = [_at(match.side.epsilon, each) for each, match in sides]
    noises = [float(norm(each.real["sums"] - each.wide["sums"])) for each, _ in sides]
    size, kind = float(norm(pair.theirs.wide["sums"]) or norm(pair.ours.wide["sums"])), pair.ours.output.kind
    allowed = float(relative(pairing.allowance(np.array(noises), np.array(epsilons)).sum(), size, 0.0))
    coarse = max(_at(match.coarse, each) for each, match in sides)
    least = float(pairing.least_tolerance(np.array(max(epsilons)))) if _is_float(pair, pairing.program.side) else 0.0
    if not (pairing.program.side.widened or pairing.reference.side.widened):
        least = max(least, thresholds.healthy_error(kind, max(epsilons))) if least else 0.0
    if coarse > FLOAT32_EPSILON and with_coarse:
        least = max(least, min(2 * thresholds.healthy_error(kind, coarse), thresholds.MOST_ERROR_OF_ROUNDING))
    elif coarse:
        # An op that has no kernel in float64 ran in float32.
        in_float32 = (
            thresholds.LEAST_DIFFERENCE if kind == "value" else 2 * thresholds.healthy_error(kind, FLOAT32_EPSILON)
        )
        least = max(least, in_float32)
    return max(allowed, least)


def are_aligned(ours: Sequence[Sketched], theirs: Sequence[Sketched], tolerance: float) -> bool:
    """Whether gradients or updates may be the same, element by element of weights that are in another order."""
    sides = [[each.alignment for each in side if each.alignment] for side in (ours, theirs)]
    if len(sides[0]) + len(sides[1]) < len(ours) + len(theirs):
        return True
    one, other = (Alignment(*map(sum, zip(*side, strict=True))) for side in sides)
    size = math.hypot(*(norm(each.wide["sums"]) for each in theirs))
    # By Cauchy and Schwarz, an error moves the product by no more than its norm times the weight's.
    allowed = tolerance * size * math.sqrt(other.squares) + one.rounding + other.rounding
    return not abs(one.product - other.product) > allowed


def least_difference(*tapes: ResultTape) -> float:
    """Outputs that are nearer agree, whatever noise was measured."""
    is_wide = all(tape.is_in_float64 for tape in tapes)
    return thresholds.LEAST_DIFFERENCE_IN_FLOAT64 if is_wide else thresholds.LEAST_DISAGREEMENT


def is_chaotic(pair: Pair) -> bool:
    """Whether training has amplified the rounding until a run no longer follows its own shadow."""
    noise = max(float(norm(each.real["sums"] - each.wide["sums"])) for each in (pair.ours, pair.theirs))
    return bool(
        pair.ours.output.when.step and noise > thresholds.MOST_ERROR_OF_ROUNDING * norm(pair.theirs.wide["sums"])
    )


def is_result(each: Sketched) -> bool:
    """Whether it is surely meant for the user, and is no step on the way or a figure for a log."""
    return each.output.how.startswith("returned") or (each.output.how == "printed" and each.size > 1)


def sketched(tape: ResultTape) -> Iterator[Sketched]:
    for output in tape.outputs:
        real, wide = tape.sketches_of(output)[:2]
        # A loss scaler skips such a step. Where none does, the run under the tracer reports it.
        if output.kind in KINDS and not (output.kind == "gradient" and real["nan"] + real["inf"]):
            yield Sketched(output, real, wide, alignment_of(tape, output))


def _that_matter(program: ResultTape, reference: ResultTape) -> tuple[list[Sketched], list[Sketched]]:
    """If two calls finish their work in NumPy and return the same, what they handed to it on the way may differ."""
    ours, theirs = list(sketched(program)), list(sketched(reference))
    if not any(tape.results[each.result].op == OUTSIDE for tape in (program, reference) for each in tape.outputs):
        return ours, theirs
    returned = [[each for each in side if each.output.how.startswith("returned")] for side in (ours, theirs)]
    are_alike = returned[0] and [each.size for each in returned[0]] == [each.size for each in returned[1]]
    if not (are_alike and all(pair.real_error <= thresholds.LEAST_DISAGREEMENT for pair in map(Pair, *returned))):
        return ours, theirs
    ours, theirs = ([each for each in side if each.output.how != "read" or each.size == 1] for side in (ours, theirs))
    return ours, theirs


def _grouped(
    sides: Sequence[list[Sketched]], weights: Sequence[dict[int, int]]
) -> list[dict[tuple[object, ...], list[Sketched]]]:
    """Only outputs of one group can be a pair. A path in a result counts if both results have it."""
    returned = ({each.output.how for each in side if each.output.how.startswith("returned")} for side in sides)
    paths = set.intersection(*returned)
    found: list[dict[tuple[object, ...], list[Sketched]]] = [{} for _ in sides]
    for groups, side, weight in zip(found, sides, weights, strict=True):
        for each in side:
            output = each.output
            step = 0 if output.kind == "value" else output.when.step
            is_count = each.size == 1 and "float" not in output.dtype
            how = output.how if output.how in paths or output.how == "overwritten" else None
            groups.setdefault((output.kind, step, each.size, is_count, how, weight.get(output.weight)), []).append(each)
    return found


def _at(values: Array, each: Sketched) -> float:
    return float(values[each.output.result]) if each.output.result >= 0 else 0.0


def _is_float(pair: Pair, side: Side) -> bool:
    return pair.ours.output.result < 0 or side.is_float(pair.ours.output.result)


def _power_of_two(ours: float, theirs: float) -> float | None:
    if not theirs or not ours / theirs > 0:
        return None
    factor: float = 2.0 ** round(math.log2(ours / theirs))
    return factor if max(factor, 1 / factor) >= thresholds.LEAST_POWER_OF_TWO_LOSS_SCALE else None
