"""Computes the shadows of an op's results from those of its operands."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsan._frontends.host_results.arrays import at_least, distance, epsilon_of, format_of, in_float64
from tensorsan._frontends.host_results.lines import RoundingLines
from tensorsan._frontends.host_results.values import HostOp, Operand, WideResults
from tensorsan._trace.result_writer import ResultWriter, with_error
from tensorsan._trace.results import Array, Flip, Kind
from tensorsan._trace.unrounding import Unrounding, without_rounding

_NEAR_TIE = 8
"""In epsilons: how near to a threshold rounding may carry a value across it."""


class Shadows(NamedTuple):
    of_results: Sequence[tuple[Array, ...]]
    coarse: float = 0.0
    flipped: bool = False
    is_unrounded: bool = False


class ShadowRunner:
    def __init__(self, writer: ResultWriter, wide: np.dtype[Any]) -> None:
        self._writer, self._wide, self._lanes = writer, wide, writer.recording.lanes
        self._lines = RoundingLines(writer)

    def widened(self, real: Any) -> Any:
        if not isinstance(real, np.ndarray):
            return real
        return real.astype(at_least(real.dtype, self._wide), copy=False)

    def of(self, operand: Operand) -> tuple[Any, ...]:
        return operand.known.shadows or (self.widened(operand.real),) * (1 + len(self._lanes))

    def run(self, op: HostOp) -> Shadows:
        if (unrounding := self._writer.unrounding) and (unrounded := self._run_on_codes(op, unrounding)):
            return unrounded
        rounded = [real for real in op.results if self._rounds(op, real)]
        inherits = any(operand.known.shadows for operand in op.operands)
        none = [()] * len(op.results)
        if not (rounded or inherits):
            return Shadows(none)
        if op.kind is Kind.RANDOM:
            return self._adopt(op)._replace(coarse=0.0)
        if op.quantizes and all(self._is_within(operand, op.step) for operand in op.operands):
            return Shadows(none)
        columns = list(zip(*map(self.of, op.operands), strict=True)) or [()] * (1 + len(self._lanes))
        if (wide := self._run(op, columns[0])) is None:
            return self._adopt(op)
        runs = [wide, *(wide if _same(lane, columns[0]) else self._run(op, lane) or wide for lane in columns[1:])]
        shadows = [[run.arrays[index] for run in runs] for index in range(len(op.results))]
        if rounded:
            self._round_lanes(op, rounded[0], shadows, None if inherits else wide)
        flipped = False
        for index, real in enumerate(op.results):
            if not isinstance(real, np.ndarray) or real.dtype.kind in "OSU":
                shadows[index] = []
            elif op.kind is Kind.CHOICE and not format_of(real.dtype):
                flipped |= self._settle_choice(op, index, shadows[index][0])
                shadows[index] = []
            elif op.discrete or not format_of(real.dtype):
                own, shadows[index] = shadows[index][0], self._settle_near_ties(op, real, shadows[index])
                if self._writer.recording.close and real.dtype.kind == "b" and not shadows[index]:
                    # The other program's shadow cannot follow this one's rounding, as in the derivative of a ReLU.
                    op.results[index] = real if np.array_equal(real, own) else np.asarray(own)
        return Shadows(list(map(tuple, shadows)), wide.epsilon, flipped)

    def _run_on_codes(self, op: HostOp, unrounding: Unrounding) -> Shadows | None:
        """The shadows of codes are floats, and are not rounded. None if the op has nothing to do with codes."""
        real, wide = op.results[0] if op.results else None, [self.of(each)[0] for each in op.operands]
        if not isinstance(real, np.ndarray):
            return None
        known = [each.known.result for each in op.operands]
        skipped = next(
            (at for at, each in enumerate(known) if unrounding.skips(op.name, op.at, each, real.shape)), None
        )
        if skipped is not None:
            unrounding.note_clamp(real.shape, _span(op.operands[skipped].real), _span(real))
            found: WideResults | None = WideResults([without_rounding(op.name, wide[skipped])])
        elif op.casts and unrounding.holds_codes(known[0]):
            is_exact = format_of(real.dtype) or (op.operands[0].real == real).all()
            found = WideResults([in_float64(wide[0])]) if is_exact else None
        elif op.run_unrounded:
            found = op.run_unrounded(wide)
        elif any(_has_fractions(each.real, shadow) for each, shadow in zip(op.operands, wide, strict=True)):
            found = self._run(op, wide)
        else:
            return None
        if found and found.arrays[0].shape == real.shape and found.arrays[0].dtype.kind == "f":
            return Shadows([(np.asarray(each),) for each in found.arrays], found.epsilon, is_unrounded=True)
        unrounding.give_up()
        return Shadows([()] * len(op.results))

    def _rounds(self, op: HostOp, real: Any) -> bool:
        """Whether the op rounds this result more coarsely than the shadow does."""
        if not isinstance(real, np.ndarray) or at_least(real.dtype, self._wide) == real.dtype:
            return False
        if op.casts:
            source = op.operands[0].real.dtype
            return bool(source.kind != "b" and not np.can_cast(source, real.dtype))
        return op.kind is Kind.COMPUTE

    def _is_within(self, operand: Operand, step: float) -> bool:
        return all(distance(operand.real, shadow) < step for shadow in operand.known.shadows)

    def _run(self, op: HostOp, operands: Sequence[Any]) -> WideResults | None:
        found = op.run_wide(operands) if op.run_wide else None
        if found is None or list(map(np.shape, found.arrays)) != list(map(np.shape, op.results)):
            return None
        return WideResults(list(map(self.widened, found.arrays)), found.epsilon)

    def _adopt(self, op: HostOp) -> Shadows:
        """The shadow takes the real result, and so forgets how far apart the operands were."""
        arrays = [*op.results, *(operand.real for operand in op.operands)]
        coarse = max((epsilon_of(each.dtype) for each in arrays if isinstance(each, np.ndarray)), default=0.0)
        if not all(self._is_within(operand, _NEAR_TIE * coarse) for operand in op.operands):
            why = f"it cannot run in {self._wide.name}, so the rounding errors before it were not followed"
            self._writer.leave_unchecked(f"the shadow of {described(op)}", why)
        return Shadows([()] * len(op.results), coarse)

    def _round_lanes(self, op: HostOp, first: Array, shadows: list[list[Any]], exact: WideResults | None) -> None:
        line = self._lines.note(op, first)
        rounding = [number for number, lane in enumerate(self._lanes, 1) if lane.rounds(line)]
        if rounding and (exact := exact or self._run(op, [self.widened(each.real) for each in op.operands])):
            for real, wide, lanes in zip(op.results, exact.arrays, shadows, strict=True):
                if self._rounds(op, real):
                    self._lines.measure(line, op, real, wide)
                    for number in rounding:
                        lanes[number] = np.asarray(with_error(lanes[number], wide, self.widened(real), np))

    def _settle_choice(self, op: HostOp, index: int, wide: Array) -> bool:
        """All shadows go one way with the program. Returns whether the wide one would have gone another."""
        count = int(np.count_nonzero(op.results[index] != wide))
        if count:
            self._writer.tape.flips.append(Flip(op.name, *op.at, count, wide.size))
            if self._writer.recording.close:
                op.results[index] = wide
        return count > 0

    def _settle_near_ties(self, op: HostOp, real: Array, shadows: list[Array]) -> list[Array]:
        """A shadow follows the real value where rounding has carried only a few elements across a threshold."""
        sources = [each.real.dtype for each in op.operands if isinstance(each.real, np.ndarray)]
        near = _NEAR_TIE * max(map(epsilon_of, sources), default=0.0)
        values = in_float64(real)

        def follows(shadow: Array) -> bool:
            apart = (in_float64(shadow) != values) & (shadow == shadow)
            count = np.count_nonzero(apart)
            if not count or not near or count > max(1, near * real.size):
                return not count
            return bool((abs(in_float64(shadow)[apart] - values[apart]) <= 1 + near * abs(values[apart])).all())

        following = list(map(follows, shadows))
        if all(following):
            return []
        # A copy, since a shadow must not keep the program's array alive.
        return [real.astype(own.dtype) if follow else own for own, follow in zip(shadows, following, strict=True)]


def described(op: HostOp) -> str:
    place = op.at[0]
    where = place.node or (place.line and f"{place.line.file}:{place.line.line}")
    return f"{op.name} at {where}" if where else op.name


def _span(values: Array) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)


def _has_fractions(real: Any, shadow: Any) -> bool:
    return isinstance(real, np.ndarray) and not format_of(real.dtype) and shadow.dtype.kind == "f"


def _same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return all(map(operator.is_, these, those))
