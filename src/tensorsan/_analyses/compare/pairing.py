"""Pairs the results of two runs by value, and says which agree."""

from __future__ import annotations

import functools

import numpy as np

from tensorsan import formats
from tensorsan._analyses.compare import layouts
from tensorsan._analyses.compare.nearest import by_size, nearest
from tensorsan._analyses.compare.side import FLOAT32_EPSILON, Side, norm, relative
from tensorsan._trace import thresholds
from tensorsan._trace.results import Array, Kind

LEAST_TELLING_SIZE = 8


class Match:
    """One run's results, each with its nearest in the other run."""

    def __init__(self, side: Side, other: Side) -> None:
        self.side, self.other = side, other
        self.substituted = {*side.tape.substituted, *(each.theirs for each in other.tape.substituted.values())}
        """The results that agree only because one run was given the other's values."""
        self.nearest, self.distance = np.full(len(side), -1), np.full(len(side), np.inf)
        for ours, theirs in by_size(side.size, other.size):
            found, self.distance[ours] = nearest(side.sums(ours), other.sums(theirs))
            self.nearest[ours] = theirs[found]
        self.error: Array = relative(self.distance, side.norm, other.norm[self.nearest] if len(other) else 0.0)
        self.tolerance = np.zeros(len(side))
        """The relative error that rounding explains."""
        self.tight = self.agrees = self.rearranged = self.padded = np.zeros(len(side), bool)
        """Within the measured noise; within that of a coarse rounding too; the same values in another
        arrangement; among those, a batch of which only the samples agree, and not their padding."""
        self.coarse, self.inherited = np.zeros(len(side)), np.zeros(len(side))
        """The coarse rounding since the last tight agreement, and the error with which the operands agreed."""
        self.rounded_inputs: dict[int, float] = {}
        self.roundings: dict[int, float] = {}
        """The results that make a coarse rounding which the other run does not share, with its size."""
        self.row_share = np.zeros(len(side))

    def is_mutual(self, other: Match) -> Array:
        """Whether each result is also the nearest of its nearest."""
        found: Array = self.distance <= 1.01 * other.distance[self.nearest]
        return found

    @functools.cached_property
    def is_explained(self) -> list[bool]:
        found: list[bool] = (self.agrees | self.rearranged).tolist()
        return found

    @functools.cached_property
    def harmless(self) -> list[int]:
        """2 if a later result agrees that was computed from all of this one, 1 if from a part of it, and else 0."""
        side, found = self.side, [0] * len(self.side)
        is_varied = side.field("squares") * side.size > 1.001 * side.field("total") ** 2
        tells = (
            (self.agrees | (self.rearranged & ~self.padded)) & is_varied & (side.size >= LEAST_TELLING_SIZE)
        ).tolist()
        sizes = side.size.tolist()
        for position in reversed(range(len(side))):
            result = side.results[position]
            rearranges = side.rearranges(position)
            level = 2 if tells[position] and result.epsilon else found[position]
            if not level or result.kind is Kind.CHOICE or position in self.substituted:
                continue
            for parent in result.parents:
                found[parent] = max(found[parent], 1 if rearranges and sizes[parent] > sizes[position] else level)
        return found


class Pairing:
    """`floor` is the least relative error that counts as a disagreement."""

    def __init__(self, program: Side, reference: Side) -> None:
        self.program, self.reference = Match(program, reference), Match(reference, program)
        self.both_widened = program.widened and reference.widened
        self.judge(thresholds.LEAST_DISAGREEMENT)

    def judge(self, floor: float, share_of_noise: float = 1.0) -> None:
        """Decide anew which results agree. With a smaller share, less than the usual allowance for noise is made."""
        self.floor, self._share_of_noise = floor, share_of_noise
        matches = self.program, self.reference
        for match in matches:
            vars(match).pop("is_explained", None), vars(match).pop("harmless", None)
            if len(match.side) and len(match.other):
                match.tolerance = self.tolerance(match, np.arange(len(match.side)), match.nearest)
            match.agrees = match.tight = match.error <= match.tolerance
        lone = self._lone_inputs()
        for match, other, own, others in zip(matches, matches[::-1], lone, lone[::-1], strict=True):
            match.rounded_inputs = _rounded_inputs(match) | _converted_weights(match.side, own, other.side, others)
            match.roundings = _roundings(match, other)
            match.coarse = _coarse(match)
        for match, other in (matches, matches[::-1]):
            if match.coarse.any() or other.coarse.any():
                _allow_coarse_rounding(match, other)
        if self.both_widened:
            self._find_rearranged()

    def allowance(self, noise: Array, epsilon: Array) -> Array:
        """The distance that one side's rounding explains, given how far its real values are from its shadow's."""
        if not self.both_widened:
            return thresholds.NOISE_OF_REAL_RUNS * noise
        # Widened programs still hold constants that were rounded to float32.
        in_float32: Array = noise * FLOAT32_EPSILON / np.maximum(epsilon, FLOAT32_EPSILON)
        return thresholds.NOISE_OF_WIDE_RUNS * in_float32

    def least_tolerance(self, epsilon: Array) -> Array:
        """Where noise is unmeasured, or small by luck, the formats must say what it may be."""
        measured = self.program.side.widened + self.reference.side.widened
        found: Array = (thresholds.UNMEASURED_EPSILONS, 2, 0)[measured] * epsilon
        return found

    def tolerance(self, match: Match, ours: Array, theirs: Array) -> Array:
        side, other = match.side, match.other
        theirs_allows = np.where(theirs >= 0, self.allowance(other.noise[theirs], other.epsilon[theirs]), 0)
        allowed = (self.allowance(side.noise[ours], side.epsilon[ours]) + theirs_allows) * self._share_of_noise
        least = self.least_tolerance(np.maximum(side.epsilon[ours], other.epsilon[theirs]))
        least = np.where(side.floats[ours], least, 0)
        found: Array = np.maximum(relative(allowed, side.norm[ours], other.norm[theirs]), np.maximum(least, self.floor))
        return found

    def error(self, ours: int, theirs: int) -> float:
        """Between a result of the program and one of the reference. Inf if their sizes differ."""
        side, other = self.program.side, self.reference.side
        if side.size[ours] != other.size[theirs]:
            return np.inf
        return float(relative(norm(side.sums(ours) - other.sums(theirs)), side.norm[ours], other.norm[theirs]))

    def agree(self, ours: int, theirs: int) -> bool:
        error, match = self.error(ours, theirs), self.program
        if error <= self.tolerance(match, np.array([ours]), np.array([theirs]))[0]:
            return True
        return bool(match.agrees[ours] and error <= 1.5 * match.error[ours])

    @functools.cached_property
    def _layouts(self) -> list[tuple[layouts.Moments, layouts.Rows]]:
        indices = layouts.Index(self.program.side), layouts.Index(self.reference.side)
        return [(layouts.Moments(*pair), layouts.Rows(*pair)) for pair in (indices, indices[::-1])]

    def _lone_inputs(self) -> list[list[int]]:
        """For each run, the float inputs that the other has in no arrangement."""
        found: list[list[int]] = [[], []]
        for at, match in enumerate((self.program, self.reference) if self.both_widened else ()):
            side, (moments, rows) = match.side, self._layouts[at]
            is_lone = side.is_source & side.floats & ~match.tight & (moments.error > match.tolerance)
            if is_lone.any():
                is_lone &= rows.share_within(np.minimum(match.tolerance, thresholds.MOST_ERROR_OF_REARRANGED)) < 1
            found[at] = [each for each in np.flatnonzero(is_lone).tolist() if side.results[each].kind is Kind.INPUT]
        return found

    def _find_rearranged(self) -> None:
        matches = self.program, self.reference
        tolerances = [np.minimum(match.tolerance, thresholds.MOST_ERROR_OF_REARRANGED) for match in matches]
        for match, (_, rows), tolerance in zip(matches, self._layouts, tolerances, strict=True):
            match.row_share = rows.share_within(tolerance)
        for match, other, (moments, rows), tolerance in zip(
            matches, matches[::-1], self._layouts, tolerances, strict=True
        ):
            # Moments that agree far better than the values do mean another order, and not a small error.
            is_permuted = (moments.error <= tolerance) & (match.error > np.minimum(0.3, 1e5 * moments.error))
            holds_samples = rows.holds_one_of((other.row_share == 1) & ~other.tight)
            match.padded = _padded(match, holds_samples)
            found = (match.row_share == 1) | is_permuted | match.padded | _loss_scaled(match)
            match.rearranged = found & ~match.agrees


def _rounded_inputs(match: Match) -> dict[int, float]:
    """The inputs that are the other run's in a narrower format, with that format's epsilon."""
    found = {}
    for position in np.flatnonzero(match.side.is_source & ~match.tight & (match.error < 0.1)).tolist():
        result = match.side.results[position]
        is_narrower = result.epsilon > match.other.results[match.nearest[position]].epsilon
        if is_narrower and match.error[position] <= result.epsilon:
            found[position] = result.epsilon
    return found


def _converted_weights(side: Side, lone: list[int], other: Side, others: list[int]) -> dict[int, float]:
    """An export may fold or fuse wide weights, and then round them. No shadow can start from the same values."""
    widest = min((other.results[at].epsilon for at in others), default=np.inf)
    # The shadows of codes have got back what rounding took.
    fingerprints, results = side.tape.sketches["fingerprint"], side.results
    epsilons = {at: results[at].epsilon for at in lone if fingerprints[results[at].sketch] not in side.tape.restored}
    return {at: epsilon for at, epsilon in epsilons.items() if epsilon > max(widest, FLOAT32_EPSILON)}


def _roundings(match: Match, other: Match) -> dict[int, float]:
    side, own = match.side, dict(match.rounded_inputs)
    for position, size in side.tape.coarse.items():
        # Where both programs round to integers or read the same ones, that is part of the computation.
        is_shared = match.error[position] < 0.5 and other.side.tape.coarse.get(match.nearest[position], 0) > 1e-3
        is_own = not (is_shared or _reads_shared_integers(match, position))
        if size and (side.results[position].kind is Kind.KERNEL or is_own or _is_format(size)):
            own[position] = size
    return own


def _coarse(match: Match) -> Array:
    side, own = match.side, match.roundings
    if not own:
        return np.zeros(len(side))
    found, tight = list[float](), match.tight.tolist()
    for position, result in enumerate(side.results):
        # Tight agreement clears it only if that is well below what the rounding would have cost.
        size = max([own.get(position, 0.0), *(found[parent] for parent in result.parents)])
        found.append(0.0 if tight[position] and size > 1e-5 else size)
    return np.array(found)


def _reads_shared_integers(match: Match, position: int) -> bool:
    """Whether it is made of integers that the other run has too, such as pixels, in whatever arrangement."""
    side = match.side
    for parent in side.results[position].parents:
        # Indices, such as tokens, are no codes.
        while not side.is_float(parent) and side.results[parent].dtype != "int64":
            # An array of zeros, as zero points often are, matches any other one, and so proves nothing.
            if match.tight[parent] and side.size[parent] > 1 and side.norm[parent]:
                return True
            if not side.results[parent].parents:
                break
            parent = side.results[parent].parents[0]
    return False


@functools.cache
def _is_format(size: float) -> bool:
    """Whether it is the epsilon of a float, and not the step of a quantization."""
    return any(size == formats.get(name).eps for name in ("float32", "float16", "bfloat16"))


def _allow_coarse_rounding(match: Match, other: Match) -> None:
    """Past a rounding that no shadow undid, a result agrees unless its error leaps above that of its operands."""
    coarse = np.maximum(match.coarse, np.where(match.nearest >= 0, other.coarse[match.nearest], 0)).tolist()
    errors, agrees, tolerances = match.error.tolist(), match.tight.tolist(), match.tolerance.tolist()
    # Small results lie near each other by chance, and so do two that are only computed from the same one.
    tells = (match.is_mutual(other) & (match.side.size >= LEAST_TELLING_SIZE)).tolist()
    inherited, passed_on, has_leapt = list[float](), list[float](), list[bool]()
    for position, result in enumerate(match.side.results):
        inherited.append(max((passed_on[parent] for parent in result.parents), default=0.0))
        after_leap = any(has_leapt[parent] for parent in result.parents)
        if coarse[position] and result.kind is not Kind.CHOICE:
            allowed = thresholds.ERROR_LEAP * max(coarse[position], 0.0 if after_leap else inherited[-1])
            tolerances[position] = max(tolerances[position], min(allowed, thresholds.MOST_ERROR_OF_ROUNDING))
            agrees[position] = errors[position] <= tolerances[position]
        passed_on.append(errors[position] if agrees[position] and tells[position] else inherited[-1])
        is_near_miss = tells[position] and errors[position] < thresholds.NEAR_MISS
        has_leapt.append(not agrees[position] and (after_leap or is_near_miss))
    match.agrees, match.tolerance, match.inherited = np.array(agrees), np.array(tolerances), np.array(inherited)


def _padded(match: Match, holds_samples: Array) -> Array:
    """A batch agrees with single samples for as long as the share of its rows that they have does not fall."""
    found, share = np.zeros(len(match.side), bool), match.row_share.tolist()
    if not (holds_samples & (match.row_share < 1)).any():
        return found
    levels: list[float] = []
    for position, result in enumerate(match.side.results):
        level = min((levels[parent] for parent in result.parents if levels[parent]), default=0.0)
        if holds_samples[position] and level - 1e-9 <= share[position] < 1:
            found[position], level = True, share[position]
        levels.append(0.0 if match.tight[position] else level)
    return found


def _loss_scaled(match: Match) -> Array:
    """Gradients that are the other run's times a power of two."""
    side, other, found = match.side, match.other, np.zeros(len(match.side), bool)
    sizes = [
        np.where(each.in_backward & (each.norm > 0), each.size, missing) for each, missing in ((side, -1), (other, -2))
    ]
    sizes[0][match.tight | (side.size < LEAST_TELLING_SIZE)] = -1
    for ours, theirs in by_size(*sizes):
        at, apart = nearest(side.sums(ours) / side.norm[ours, None], other.sums(theirs) / other.norm[theirs, None])
        powers = np.log2(side.norm[ours] / other.norm[theirs[at]])
        tolerance = np.minimum(match.tolerance[ours], thresholds.MOST_ERROR_OF_REARRANGED)
        is_scale = (np.abs(powers - powers.round()) < 1e-4) & (
            2.0 ** np.abs(powers) >= thresholds.LEAST_POWER_OF_TWO_LOSS_SCALE
        )
        found[ours] = (apart <= tolerance) & is_scale
    return found
