"""Fills the tape of a comparison, for a frontend of any framework."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsan._census.sketch import Sketcher
from tensorsan._report import Unchecked
from tensorsan._trace.output_values import LARGEST_COMPARED, has_fill, needs_preparing, on_host, prepare
from tensorsan._trace.places import Place, SavedPlace, When
from tensorsan._trace.results import OUTSIDE, Array, Kind, Output, Recording, Result, ResultTape
from tensorsan._trace.substitutes import Substitutes
from tensorsan._trace.unrounding import Unrounding

MOST_ROWS = 512
MOST_ELEMENTS_IN_ROWS = 1 << 21
_SHORTEST_ROW = 4
_MOST_SOURCES = 64
_MOST_GAPS = 100


class ResultWriter:
    """An array is whatever `census` takes. Frontends of several frameworks may share one writer."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.tape = ResultTape()
        self.sketcher = Sketcher()
        self.records_results = not recording.lanes
        self.substitutes = Substitutes(recording, self.tape)
        self.unrounding = Unrounding(recording, self.tape) if recording.unrounded else None

    def add(
        self,
        op: str,
        kind: Kind,
        at: tuple[Place, When],
        parents: Sequence[int],
        real: Any,
        wide: Any = None,
        *,
        dtype: str,
        epsilon: float = 0.0,
        arguments: tuple[object, ...] = (),
    ) -> int:
        """Record a result, and return its id, or -1 if results are not recorded."""
        if not self.records_results:
            return -1
        take = self.unmasked if self.recording.close else lambda arrays: list(map(self.sketcher.add, arrays))
        slots = take([real] if wide is None else [real, wide])
        results = self.tape.results
        results.append(
            Result(op, kind, *at, tuple(parents), tuple(real.shape), dtype, arguments, epsilon, slots[0], slots[-1])
        )
        if self.unrounding:
            self.unrounding.note(has_fractions=not epsilon and wide is not None and "float" in str(wide.dtype))
        self.substitutes.note(len(results) - 1, real if wide is None else wide)
        if self.wants_rows(real.shape):
            self.add_rows(len(results) - 1, real if wide is None else wide)
        return len(results) - 1

    def add_output(
        self,
        kind: str,
        how: str,
        result: int,
        at: tuple[Place, When],
        real: Any,
        shadows: Sequence[Any] = (),
        *,
        dtype: str,
        before: tuple[int, ...] = (),
        scale: float = 1.0,
        weight: int = -1,
    ) -> None:
        """`shadows` has the wide shadow and then each lane's, or nothing if the real value is as wide."""
        slots, fill = self.sketch_all(real, shadows), None
        if kind in ("value", "scores") and needs_preparing(self.sketcher.get(slots[0]), dtype):
            arrays, scale, fill = prepare([real, *shadows])
            if 1 / scale > LARGEST_COMPARED:
                self.leave_unchecked("an output", f"its values are beyond {LARGEST_COMPARED:g}")
                return
            slots = self.sketch_all(arrays[0], arrays[1:])
        output = Output(kind, how, result, *at, tuple(real.shape), dtype, slots, before, scale, fill, weight)
        self.tape.outputs.append(output)

    def add_returned_array(self, path: str, array: Array, *, epsilon: float) -> None:
        """NumPy's or Python's own numbers. They are a value that left the framework, or were computed from those."""
        outputs, how = self.tape.outputs, f"returned{path}"
        read = [each for each in outputs if each.kind == "value" and each.how == "read"][-_MOST_SOURCES:]
        sums = self.sketcher.get(self.sketcher.add(array))["sums"]
        for each in reversed(read):
            got = self.sketcher.get(each.handed if each.handed >= 0 else each.sketches[0])["sums"]
            if math.prod(each.shape) == array.size and np.allclose(got, sums, 1e-7, 0):
                outputs.append(each._replace(how=how, shape=array.shape))
                return
        at = (read[-1].place, read[-1].when) if read else (SavedPlace(()), When("forward", 0))
        parents = [each.result for each in read if each.result >= 0]
        result = self.add(OUTSIDE, Kind.VIEW, at, parents, array, dtype=array.dtype.name, epsilon=epsilon)
        if parents and self.recording.close:
            real = [each.result for each in read if each.handed < 0 and each.result >= 0]
            self.tape.coarse[result] = max(epsilon, self._narrowest_before(real), *map(self._rounding_of, read))
        self.add_output("value", how, result, at, array, dtype=array.dtype.name)

    def _rounding_of(self, read: Output) -> float:
        """A single number reaches Python as wide as its shadow, and an array in its own format."""
        return self.tape.results[read.result].epsilon if read.shape and read.result >= 0 else 0.0

    def _narrowest_before(self, some: list[int]) -> float:
        results, behind = self.tape.results, set(some)
        for at in reversed(range(max(some, default=-1) + 1)):
            if at in behind:
                behind.update(results[at].parents)
        return max((results[at].epsilon for at in behind), default=0.0)

    def sketch_all(self, real: Any, shadows: Sequence[Any]) -> tuple[int, ...]:
        """The slots for `Output.sketches` or `Output.before`."""
        slots = tuple(map(self.sketcher.add, (real, *shadows)))
        return slots if shadows else slots * (2 + len(self.recording.lanes))

    def unmasked(self, arrays: Sequence[Any]) -> list[int]:
        """Sketch one value's arrays. A mask's fill, such as -1e9, would drown the rest, so it is left out."""
        slot = self.sketcher.add(arrays[0])
        found = self.sketcher.get(slot)
        is_mask = has_fill(found) and self._has_others(found, arrays[0])
        floor = -float(found["max_abs"]) / 2 if is_mask else -math.inf
        first = slot if floor == -math.inf else self.sketcher.add(arrays[0], floor)
        return [first, *(self.sketcher.add(array, floor) for array in arrays[1:])]

    @staticmethod
    def _has_others(found: np.void, array: Any) -> bool:
        """Large negative numbers that are all alike are data, such as summed log-probabilities."""
        return bool(found["squares"] / found["max_abs"] ** 2 < 0.98 * math.prod(array.shape))

    def wants_rows(self, shape: Sequence[int]) -> bool:
        if not self.recording.close or not shape or shape[-1] < _SHORTEST_ROW:
            return False
        return 0 < math.prod(shape[:-1]) <= MOST_ROWS and math.prod(shape) <= MOST_ELEMENTS_IN_ROWS

    def add_rows(self, result: int, array: Any) -> None:
        values = on_host(array)
        if values.dtype.kind != "c":
            rows = values.reshape(-1, values.shape[-1]).astype(np.float64, copy=False)
            with np.errstate(all="ignore"):
                self.tape.rows[result] = (rows @ _projections(rows.shape[1])).astype(np.float32)

    def leave_unchecked(self, what: str, why: str) -> None:
        if (gap := Unchecked(what, why)) not in self.tape.gaps and len(self.tape.gaps) < _MOST_GAPS:
            self.tape.gaps.append(gap)

    def finish(self) -> ResultTape:
        self.tape.sketches = self.sketcher.collect()
        return self.tape


@functools.lru_cache(maxsize=64)
def _projections(length: int) -> Array:
    return np.random.default_rng(length).standard_normal((length, 3))


def with_error(lane: Any, exact: Any, real: Any, xp: Any) -> Any:
    """A lane's result with the error that the real op made. `exact` is the wide op's result on the real operands.

    Where the lane's value is the smaller, the error shrinks with it, so that a variance stays positive.
    """
    error = xp.where(real == exact, xp.zeros_like(exact), real - exact)
    ratio = xp.where(abs(lane) < abs(exact), lane / exact, xp.ones_like(exact))
    return xp.where(xp.isfinite(error), lane + error * ratio, real)
