"""From an output on which two runs disagree back to the stretch in which they part, and to one result in it."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from tensorsan._analyses.compare import layouts
from tensorsan._analyses.compare.nearest import by_size, nearest
from tensorsan._analyses.compare.pairing import LEAST_TELLING_SIZE, Pairing
from tensorsan._analyses.compare.side import FLOAT32_EPSILON, Side, relative
from tensorsan._analyses.compare.suspects import Suspects, stem_of
from tensorsan._census.sketch import SUMS
from tensorsan._trace import thresholds
from tensorsan._trace.places import Place
from tensorsan._trace.results import Kind

_CHANCE = 0.01
"""Two small results count as counterparts only if unrelated ones would be as near less often than this."""


_LEAST_SIZE_WITH_SPREAD = 4


class Stretch(NamedTuple):
    """All are ids of results."""

    ours: int
    theirs: int
    """The first pair that disagrees."""
    origin: int
    program: list[int]
    reference: list[int]
    """What lies between the last agreements and that pair, which is included."""
    same_op: bool = False
    """Whether the pair comes of the same op on operands that agree."""
    other_operand: tuple[int, int] | None = None
    """If the op is the same, and the program gives it another of the values that both runs have: the two operands."""


def find_stretch(pairing: Pairing, ours: int, theirs: int, error: float) -> tuple[Disagreement, Stretch]:
    """`error` is that of the output which these results hold.

    Differences far below it are passed over. But an error that only creeps past that floor was made elsewhere, so the
    floor is moved until the first disagreement is a leap.
    """
    # An update is a small part of its weight, so the weight's own error may be much smaller.
    highest = pairing.error(ours, theirs) / 10 or error / 10
    usual = min(max(error / 1000, thresholds.LEAST_DISAGREEMENT), thresholds.MOST_ERROR_OF_REARRANGED, highest)
    is_sharp = pairing.both_widened and not (pairing.program.coarse[ours] or pairing.reference.coarse[theirs])
    floors = [floor for floor in (usual, usual / 10, usual / 100, usual * 10, usual * 100) if floor <= highest]
    for floor in (*floors, usual) if is_sharp else (usual,):
        pairing.judge(floor, min(1.0, floor / min(usual, thresholds.LEAST_DISAGREEMENT)))
        disagreement = Disagreement(pairing, ours, theirs)
        if disagreement.is_leap(stretch := disagreement.stretch()):
            break
    return disagreement, stretch


class Disagreement:
    """All that led to one output and does not agree, in both runs."""

    def __init__(self, pairing: Pairing, ours: int, theirs: int) -> None:
        self.pairing, self._output = pairing, (ours, theirs)
        self._side, self._other = pairing.program.side, pairing.reference.side
        # If the output is only out of order, then arrangements are what matters.
        self._strict = pairing.program.rearranged[ours] and pairing.reference.rearranged[theirs]
        self._agrees, self._other_agrees = (
            match.agrees.tolist() if self._strict else match.is_explained
            for match in (pairing.program, pairing.reference)
        )
        self.ours, self.theirs = self._behind(ours), self._behind_theirs(theirs)
        self.near_misses = self._same_code() | self._same_convolutions() | self._near_misses() | {ours: theirs}

    def stretch(self) -> Stretch:
        first = self._first_near_miss()
        ours, theirs, same_op, other_operand = self._descend(first, self.near_misses[first])
        program, reference = self._behind(ours), self._behind_theirs(theirs)
        if same_op or other_operand:
            program, reference = [ours], self._behind_theirs(theirs) if other_operand else [theirs]
            origin = self._source_of_rounding(ours) if same_op else ours
        elif self._merges_other_axes(ours, theirs):
            origin = ours
        elif self.is_reordered(ours, theirs):
            origin = self._first_reordered(ours)
        else:
            suspects = Suspects(self.pairing.program, self._behind)
            program = suspects.up_to_first_surprise(program)
            origin = suspects.likeliest(program, reference)
            if operands := self._misordered_operand(origin, reference):
                return Stretch(*operands, operands[0], [operands[0]], [operands[1]])
        return Stretch(ours, theirs, origin, sorted({origin, *program}), reference, same_op, other_operand)

    def is_leap(self, stretch: Stretch) -> bool:
        match, side = self.pairing.program, self._side
        error = self.pairing.error(*(stretch.other_operand or (stretch.ours, stretch.theirs)))
        before = max(
            (match.error[each] for each in side.parents_outside(stretch.program) if match.agrees[each]), default=0
        )
        only_amplifies = (
            stretch.same_op and side.results[stretch.ours].arguments == self._other.results[stretch.theirs].arguments
        )
        # Constants that were rounded to float32 make a leap too, from nothing.
        least = 1000 * before if side.tape.is_in_float64 and self._other.tape.is_in_float64 else 4 * FLOAT32_EPSILON
        return error > max(10 * before, least) and not (only_amplifies and before > 1e-12)

    def is_reordered(self, ours: int, theirs: int) -> bool:
        tolerance = min(self.pairing.program.tolerance[ours], thresholds.MOST_ERROR_OF_REARRANGED)
        if not self.pairing.both_widened:
            tolerance = self.pairing.program.tolerance[ours] / 4
        is_far = math.inf > self.pairing.error(ours, theirs) > 100 * tolerance
        return is_far and layouts.have_same_moments(self._side.sketch(ours), self._other.sketch(theirs), tolerance)

    def _behind(self, start: int) -> list[int]:
        return self._side.ancestors(start, lambda each: not self._agrees[each])

    def _behind_theirs(self, start: int) -> list[int]:
        return self._other.ancestors(start, lambda each: not self._other_agrees[each])

    def _same_code(self) -> dict[int, int]:
        """Results of the same line of the same module are counterparts, however far apart they are."""
        found: list[dict[object, list[int]]] = [{}, {}]
        for calls, side, results in zip(found, (self._side, self._other), (self.ours, self.theirs), strict=True):
            for at in results:
                result = side.results[at]
                if result.kind is Kind.COMPUTE and (code := _code_of(result.place)):
                    calls.setdefault((code, result.op, result.shape, result.when.phase), []).append(at)
        shared = (each for each in found[0] if len(found[0][each]) == len(found[1].get(each, ())))
        return {ours: theirs for each in shared for ours, theirs in zip(found[0][each], found[1][each], strict=True)}

    def _same_convolutions(self) -> dict[int, int]:
        """So are convolutions of one image with one kernel, which another padding or stride leaves far apart."""
        match, side, other = self.pairing.program, self._side, self._other
        theirs = [at for at in self.theirs if stem_of(other.results[at].op) == "conv"]
        found = {}
        for at in (at for at in self.ours if stem_of(side.results[at].op) == "conv"):
            if len(operands := side.results[at].parents[:2]) == 2 and all(match.tight[each] for each in operands):
                for rival in (each for each in theirs if other.results[each].shape == side.results[at].shape):
                    if all(map(self.pairing.agree, operands, other.results[rival].parents)):
                        found[at] = rival
        return found

    def _near_misses(self) -> dict[int, int]:
        """Results that are each other's nearest, and nearer than chance would have them."""
        side, other, found = self._side, self._other, dict[int, int]()
        squares, totals = side.field("squares"), side.field("total")
        all_ours, all_theirs = np.array(self.ours), np.array(self.theirs)
        for ours, theirs in (
            (all_ours[a], all_theirs[b]) for a, b in by_size(side.size[all_ours], other.size[all_theirs])
        ):
            sums = side.sums(ours), other.sums(theirs)
            (there, apart), (_, back) = nearest(*sums), nearest(*sums[::-1])
            errors = relative(apart, side.norm[ours], other.norm[theirs[there]])
            limit = min(
                thresholds.NEAR_MISS, (_CHANCE / len(theirs)) ** (1 / max(1, min(side.size[ours[0]], SUMS) - 1))
            )
            if (size := side.size[ours[0]]) >= _LEAST_SIZE_WITH_SPREAD:
                # Unrelated results are near each other if both are almost constant, as deviations and weights of 1 are.
                spread = np.sqrt(np.maximum(squares[ours] - totals[ours] ** 2 / size, 0))
                errors = np.where(
                    spread > 1e-6 * side.norm[ours], np.maximum(errors, relative(apart, spread, 0.0)), errors
                )
            near = (apart <= 1.01 * back[there]) & (errors < limit)
            found |= zip(ours[near].tolist(), theirs[there[near]].tolist(), strict=True)
        return found

    def _first_near_miss(self) -> int:
        """The one with the longest way to the output. Time would put a later layer's prepared weights first."""
        side, harmless = self._side, self.pairing.program.harmless
        ways = {self._output[0]: 0.0}
        for position in reversed(self.ours):
            step = 1e-3 if side.rearranges(position) else 1.0
            for parent in side.results[position].parents:
                ways[parent] = max(ways.get(parent, 0.0), ways[position] + step)
        suspects = [each for each in self.near_misses if harmless[each] < 2] or [self._output[0]]
        return max(suspects, key=lambda each: (ways[each], -each))

    def _descend(self, ours: int, theirs: int) -> tuple[int, int, bool, tuple[int, int] | None]:
        """While both runs do the same op, the difference came with an operand."""
        pairing, side, other = self.pairing, self._side, self._other
        while not self._merges_other_axes(ours, theirs):
            ours, theirs = _before_copies(side, ours), _before_copies(other, theirs)
            one, two = side.results[ours], other.results[theirs]
            operands = list(zip(one.parents, two.parents, strict=False))
            is_same = stem_of(one.op) == stem_of(two.op) and len(one.parents) == len(two.parents)
            if not is_same or not operands or any(side.size[a] != other.size[b] for a, b in operands):
                return ours, theirs, False, None
            differing = [pair for pair in operands if not pairing.agree(*pair)]
            if len(operands) == 2 and stem_of(one.op) in ("add", "mul"):
                swapped = list(zip(one.parents, reversed(two.parents), strict=True))
                if sum(pairing.error(*pair) for pair in swapped) < sum(pairing.error(*pair) for pair in operands):
                    differing = [pair for pair in swapped if not pairing.agree(*pair)]
            if not differing:
                return ours, theirs, True, None
            harmless, agrees = pairing.program.harmless, pairing.program.agrees
            pair = min(differing, key=lambda pair: (agrees[pair[0]], harmless[pair[0]], -side.depth[pair[0]]))
            if agrees[pair[0]] and not self._agrees_by_chance(*pair):
                return ours, theirs, False, pair
            ours, theirs = pair
        return ours, theirs, False, None

    def _merges_other_axes(self, ours: int, theirs: int) -> bool:
        """Another order of axes, such as channels last, does no harm until they are flattened."""
        sides = (self._side, ours), (self._other, theirs)
        after = [side.results[at].shape for side, at in sides]
        before = [side.results[_before_copies(side, at)].shape for side, at in sides]
        is_permuted = before[0] != before[1] and sorted(before[0]) == sorted(before[1])
        return (
            is_permuted and after[0] == after[1] and len(after[0]) < len(before[0]) and self.is_reordered(ours, theirs)
        )

    def _agrees_by_chance(self, ours: int, theirs: int) -> bool:
        """A token or two are likely to equal some other integers of a run, though both runs chose them in one way."""
        one, two = self._side.results[ours], self._other.results[theirs]
        is_few = not one.epsilon and self._side.size[ours] < LEAST_TELLING_SIZE
        return bool(is_few and one.parents and stem_of(one.op) == stem_of(two.op))

    def _misordered_operand(self, product: int, reference: list[int]) -> tuple[int, int] | None:
        """Another layout is harmless until a matrix product takes it with an operand that was not moved to match."""
        side, other, match = self._side, self._other, self.pairing.program
        moved = [each for each in side.results[product].parents if not match.agrees[each]]
        if stem_of(side.results[product].op) not in ("mm", "addmm") or len(moved) != 1:
            return None
        ours, theirs = moved[0], other.parents_outside(reference)
        rivals = (each for each in theirs if other.results[each].shape == side.results[ours].shape)
        return next(((ours, each) for each in rivals if self.is_reordered(ours, each)), None)

    def _first_reordered(self, ours: int) -> int:
        side, match = self._side, self.pairing.program
        while True:
            earlier = [
                each for each in side.results[ours].parents if match.rearranged[each] and match.harmless[each] != 1
            ]
            if not earlier or side.results[ours].kind is Kind.MOVE:
                return ours
            ours = max(earlier, key=side.depth.__getitem__)

    def _source_of_rounding(self, ours: int) -> int:
        """An op may only amplify the error of a quantization. Follow the largest error back to that."""
        side, match = self._side, self.pairing.program
        theirs = self.near_misses.get(ours, match.nearest[ours])
        if not match.coarse[ours] or side.results[ours].arguments != self._other.results[theirs].arguments:
            return ours
        found = ours
        while parents := [each for each in side.results[ours].parents if match.coarse[each]]:
            if ours in side.tape.coarse:
                found = ours
                # Codes that become floats again were rounded before, unless they came from a file.
                if not (parents := [each for each in parents if not side.is_float(each)]):
                    return found
            ours = max(parents, key=lambda each: match.error[each] if match.agrees[each] else match.inherited[each])
        return ours if ours in side.tape.coarse or found not in side.tape.coarse else found


@functools.lru_cache(1 << 14)
def _code_of(place: Place) -> tuple[object, ...] | None:
    module = place.module() if place.frames else None
    return (place.frames[-1].file, place.frames[-1].line, module) if module and not module.isdecimal() else None


def _before_copies(side: Side, result: int) -> int:
    """Back through casts, copies and reshapes, which leave the values as they are."""
    while side.rearranges(result):
        sums, tolerance = side.sums(result), 1e-12 if side.widened else 2 * side.results[result].epsilon
        same = (
            parent
            for parent in itertools.islice(side.results[result].parents, 2)
            if side.size[parent] == side.size[result]
            and np.linalg.norm(side.sums(parent) - sums) <= tolerance * side.norm[result]
        )
        if (parent := next(same, None)) is None:
            break
        result = parent
    return result
