"""Plans where a quantized program is to go on from the other's values: right after each quantized layer."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

import numpy as np

from tensorsan._analyses.compare.pairing import LEAST_TELLING_SIZE, Match
from tensorsan._analyses.compare.side import FLOAT32_EPSILON, Side, norm
from tensorsan._analyses.compare.suspects import stem_of
from tensorsan._trace import thresholds
from tensorsan._trace.results import OUTSIDE, Kind, Substitute, line_key

_MOST_CANDIDATES, _LEAST_WITH_REST = 6, 64
_SMALL_STEP, _TIE = 1.5, 1.1
"""In a layer's own errors. A step under the first is still part of the layer, and the other run's under the second.
Between the two, the values show on which side of a step a result lies, so both runs are cut at the same point."""
_AFFINE = re.compile(
    r"(add|sub|mul|div|neg|addcmul|clamp|clip|min|max|relu|round|cast|convert_element_type)$|.*quantize"
)
_PRODUCT = re.compile(r"mm( |$)|matmul|conv(?!ert)|(?<!quantize)linear(_|$)|einsum|pack_mm|gemm_4bit")


def is_product(op: str) -> bool:
    return bool(_PRODUCT.search(stem_of(op)))


def is_affine(op: str) -> bool:
    """Whether it is one of the elementwise steps with which a quantized layer scales, shifts and clips its result."""
    return bool(_AFFINE.match(stem_of(op)))


def is_inner(op: str) -> bool:
    """Whether it is a value inside a fused op, which the program never holds."""
    return op.endswith(")")


def has_quantization(match: Match) -> bool:
    return any(size > FLOAT32_EPSILON for size in match.roundings.values())


def plan_substitutes(match: Match) -> Iterator[Substitute]:
    """For the first result after each coarse rounding that has a counterpart."""
    planner, side = _Planner(match), match.side
    steps: list[float] = []
    for at, result in enumerate(side.results):
        step = max([match.roundings.get(at, 0.0), *(steps[parent] for parent in result.parents)])
        if match.tight[at] or step <= FLOAT32_EPSILON:
            step = 0.0
        elif substitute := planner.substitute_for(at, step):
            yield substitute
            # A quantized tensor rounds whatever is put in it.
            step *= result.dtype.startswith("q")
        steps.append(step)


class _Graph:
    def __init__(self, side: Side) -> None:
        self.side = side
        self.children: list[list[int]] = [[] for _ in side.results]
        self.turn: list[int] = []
        """How often the same op has run at the same place before."""
        self._runs: dict[object, list[int]] = {}
        for at, result in enumerate(side.results):
            for parent in set(result.parents):
                self.children[parent].append(at)
            self.turn.append(len(runs := self.runs_of(at)))
            runs.append(at)

    def runs_of(self, at: int) -> list[int]:
        result = self.side.results[at]
        return self._runs.setdefault((result.place, result.op), [])

    def is_within(self, one: int, other: int, share: float) -> bool:
        side = self.side
        is_alike = side.size[one] == side.size[other] and side.is_float(other)
        return bool(is_alike and norm(side.sums(one) - side.sums(other)) <= share * side.norm[one])

    def around(self, start: int, share: float) -> list[int]:
        """`start`, and the results that small steps lead to from it, forwards or backwards."""
        found = [start]
        for at in found:
            near = (each for each in (*self.side.results[at].parents, *self.children[at]) if each not in found)
            found += [each for each in dict.fromkeys(near) if self.is_within(start, each, share)]
            if len(found) >= _MOST_CANDIDATES:
                break
        return sorted(found)

    def users_of(self, at: int) -> set[tuple[str, str]]:
        """The lines and ops that compute from it next."""
        found, results = set[tuple[str, str]](), self.side.results
        for child in self.children[at]:
            result = results[child]
            is_copy = self.side.rearranges(child) and self.side.size[child] == self.side.size[at]
            found |= self.users_of(child) if is_copy else {(line_key(result.place, result.when), result.op)}
        return found


class _Planner:
    def __init__(self, match: Match) -> None:
        self._match, self._side, self._other = match, match.side, match.other
        self._ours, self._theirs = _Graph(match.side), _Graph(match.other)
        self._outputs = {each.result for each in match.side.tape.outputs}
        self._earlier: dict[int, tuple[int, ...]] = {}
        self._by_first_run: dict[int, Substitute] = {}

    @functools.cached_property
    def _is_near(self) -> list[bool]:
        match, side = self._match, self._side
        # Results that are almost constant are near each other by chance.
        spread = np.sqrt(np.maximum(side.field("squares") - side.field("total") ** 2 / np.maximum(side.size, 1), 0))
        # So are those in which one element outweighs the rest, as a language model's massive activation does.
        rest = np.sqrt(np.maximum(side.field("squares") - side.field("max_abs").astype(float) ** 2, 0))
        spread = np.where(side.size >= _LEAST_WITH_REST, np.minimum(spread, rest), spread)
        is_near = (match.error < thresholds.MOST_ERROR_OF_ROUNDING) & (match.distance < thresholds.NEAR_MISS * spread)
        tells = side.size >= LEAST_TELLING_SIZE
        tells[[at for at in self._outputs if at >= 0]] = True
        found: list[bool] = (is_near & tells & side.floats & (side.field("skipped") == 0)).tolist()
        return found

    def substitute_for(self, at: int, step: float) -> Substitute | None:
        result, first = self._side.results[at], self._ours.runs_of(at)[0]
        if result.kind is Kind.INPUT or result.op == OUTSIDE or is_inner(result.op) or "complex" in result.dtype:
            return None
        # After a flipped choice nothing is near, and the passes of a loop may be too near to tell apart.
        if (known := self._by_first_run.get(first)) and (found := self._in_turn(known, at)):
            return found
        nearest = int(self._match.nearest[at])
        if not self._is_near[at] or self._other.is_weight[nearest]:
            return None
        error = float(self._match.error[at])
        own_error = min(error, step)
        candidates = self._theirs.around(nearest, _SMALL_STEP * error)
        users = self._ours.users_of(at)
        if same_code := [each for each in candidates if users and self._theirs.users_of(each) == users]:
            found = Substitute(at, (same_code[0],), 0.0, self._earlier.get(at, ()))
        elif (child := self._next_step(at, _SMALL_STEP * error)) is None:
            found = Substitute(at, tuple(candidates), _TIE * own_error, self._earlier.get(at, ()))
        elif in_module := self._in_module(at, child, candidates):
            found = Substitute(at, in_module, _TIE * own_error, self._earlier.get(at, ()))
        else:
            self._earlier[child] = (*self._earlier.get(at, ()), at)
            return None
        if in_turn := self._in_turn(found, at):
            self._by_first_run[first] = in_turn
        return in_turn or found

    def _next_step(self, at: int, share: float) -> int | None:
        """One that may still be part of the layer, and is too small for the values to show on which side this lies."""
        side = self._side
        for child in () if at in self._outputs else self._ours.children[at]:
            is_part = is_affine(side.results[child].op) or side.rearranges(child)
            if is_part and child not in side.tape.coarse and self._ours.is_within(at, child, share):
                return child
        return None

    def _in_module(self, at: int, child: int, candidates: list[int]) -> tuple[int, ...]:
        """If a module ends with this result, the candidates in the other run's module of that name."""
        module = self._side.results[at].place.module()
        if not module or self._side.results[child].place.module() == module:
            return ()
        return tuple(each for each in candidates if self._other.results[each].place.module() == module)

    def _in_turn(self, model: Substitute, at: int) -> Substitute | None:
        """If both runs pass these places equally often, the counterparts are those of the same pass."""
        turns = [self._theirs.runs_of(each) for each in model.candidates]
        if any(len(each) != len(self._ours.runs_of(at)) for each in turns):
            return None
        candidates = tuple(each[self._ours.turn[at]] for each in turns)
        if any(self._other.size[each] != self._side.size[at] or self._other.is_weight[each] for each in candidates):
            return None
        return Substitute(at, candidates, model.tie, self._earlier.get(at, ()))
