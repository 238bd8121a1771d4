"""Follows a quantization's codes in a run whose shadow does not round them, and so should equal the other program."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorsan._trace.places import Place, When
from tensorsan._trace.results import Array, Kind, Recording, ResultTape, Span, line_key

EPSILON = 2.0**-3
"""That of codes. It tells an analysis that their real values are far noisier than a float32's."""
_MOST_STEPS = 1.5
"""By which a code is clipped whose scale spans all the values."""
_CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "clip", "max", "min", "maximum", "minimum"})
_SHIFTS = frozenset({"add", "sub", "rsub", "neg", "copysign"})
ROUNDINGS = frozenset({"round", "floor", "ceil", "trunc"})
_BITWISE = re.compile(r"bitwise_|shift|^i?(and|or|xor)$")
_DIVISIONS = frozenset({"remainder", "fmod", "floor_divide"})


class Grid(NamedTuple):
    """The values that a quantizer can give. Its scale and zero point broadcast over them."""

    scale: Any
    zero: Any
    lowest: float
    highest: float


def name_of(op: str) -> str:
    return op.rpartition(".")[2].strip("_").lower()


def is_bitwise(op: str) -> bool:
    return bool(_BITWISE.search(name_of(op)))


def packs(op: str) -> bool:
    """Whether it may put several codes into one integer, or take them out."""
    return is_bitwise(op) or name_of(op) in _DIVISIONS


def without_rounding(op: str, values: Any) -> Any:
    """What an op gives on average. So `floor(x + 0.5)` gives `x`, and a bare `floor` keeps its bias."""
    if name_of(op) == "trunc":
        return values - 0.5 * (values > 0) + 0.5 * (values < 0)
    return values + {"floor": -0.5, "ceil": 0.5}.get(name_of(op), 0.0)


def remainders_path(folder: str, fingerprint: int) -> Path:
    return Path(folder, f"{fingerprint}.npy")


class Unrounding:
    """Codes are the results of the planned roundings, also once shifted, clamped or moved, and the loaded ones.

    Values are NumPy's or PyTorch's. An op asks before its result is on the tape.
    """

    def __init__(self, recording: Recording, tape: ResultTape) -> None:
        assert recording.unrounded is not None
        self._tape, self._folder, self._plan = tape, recording.folder, recording.unrounded
        self._lines, self._clipping, self._rounding = (
            set(self._plan.lines),
            set(self._plan.clipping),
            set(self._plan.rounding),
        )
        self._codes: set[int] = set()
        self._by_formula: set[int] = set()
        self._packed: dict[int, Array] = {}
        tape.is_unrounded = True

    def skips(self, op: str, at: tuple[Place, When], operand: int, shape: tuple[int, ...]) -> bool:
        """Whether the shadow of the op's result, which has this shape, is that of this operand `without_rounding`."""
        if name_of(op) in _CLAMPS:
            is_kept = len(self._tape.results) in self._clipping
            return operand in self._codes and self._tape.results[operand].shape == shape and not is_kept
        return name_of(op) in ROUNDINGS and self.is_planned(at)

    def is_planned(self, at: tuple[Place, When]) -> bool:
        return line_key(*at) in self._lines

    def holds_codes(self, result: int) -> bool:
        return result in self._codes

    def is_shifted(self, codes: int) -> bool:
        return name_of(self._tape.results[codes].op) not in ROUNDINGS

    def has_undone(self, result: int) -> bool:
        return result in self._codes or result in self._by_formula

    def note_formula(self, count: int) -> None:
        """The next results are a quantized op's, and their shadows come from its formula."""
        self._by_formula.update(range(len(self._tape.results), len(self._tape.results) + count))

    def note_kernel(self, error: float) -> None:
        """By this much the next result is off what its real operands give, beside its rounding."""
        if error > 0:
            self._tape.miscomputed[len(self._tape.results)] = error

    def note(self, *, has_fractions: bool) -> None:
        """Of the last result on the tape. `has_fractions` if it is of integers, and its shadow is not."""
        results = self._tape.results
        at, result, name = len(results) - 1, results[-1], name_of(results[-1].op)
        passes_on = result.kind in (Kind.VIEW, Kind.MOVE) or name in _CLAMPS or name in _SHIFTS
        passes_on |= name == "mul" and any(name_of(results[each].op) in ("sign", "sgn") for each in result.parents)
        is_planned = name in ROUNDINGS and self.is_planned((result.place, result.when))
        if has_fractions or is_planned or (passes_on and not self._codes.isdisjoint(result.parents)):
            self.note_codes(at, result.wide if result.kind is Kind.INPUT else None)
            if name in _CLAMPS and at not in self._clipping:
                given = (results[each] for each in result.parents if each in self._codes)
                self._tape.unclipped += [(at, each.sketch) for each in given if each.shape == result.shape]
        elif at in self._by_formula:
            results[at] = result._replace(epsilon=EPSILON)

    def note_codes(self, result: int, unclipped: int | None) -> None:
        """`unclipped` is the sketch of the exact values of codes that were loaded."""
        self._codes.add(result)
        self._tape.results[result] = self._tape.results[result]._replace(epsilon=EPSILON)
        if unclipped is not None:
            self._tape.unclipped.append((result, unclipped))

    def remainders_of(self, fingerprint: int) -> Array | None:
        """What rounding took from these loaded codes."""
        if not (path := remainders_path(self._folder, fingerprint)).exists():
            return None
        self._tape.restored.add(fingerprint)
        found: Array = np.load(path).astype(np.float64)
        return found

    def may_be_packed(self, size: int) -> bool:
        return size in self._plan.unpacked

    def remember(self, codes: Array, exact: Array) -> None:
        """A shadow cannot follow codes through their packing, so they are known again by their values."""
        self._packed[_key(codes)] = remainders = exact - codes
        if codes.ndim == 2:
            self._packed[_key(codes.T)] = remainders.T

    def recall(self, codes: Array) -> Array | None:
        """What rounding took from these unpacked codes."""
        return self._packed.get(_key(codes))

    def codes_of(self, values: Any, grid: Grid, *, are_integers: bool = True) -> Any:
        """Not rounded. They are clipped only where the range ends at a limit, since it may replace a ReLU."""
        for limit in self._limits_for(values.shape):
            code = limit / grid.scale + grid.zero
            if abs(code - grid.lowest).max() <= 1:
                values = values.clip(limit, None)
            if abs(code - grid.highest).max() <= 1:
                values = values.clip(None, limit)
        codes = values / grid.scale + grid.zero
        return self.in_range(codes, grid.zero, grid.lowest, grid.highest) if are_integers else codes

    def in_range(self, codes: Any, zero: Any, lowest: float, highest: float) -> Any:
        """Note how much of their range the next result's codes span. Returns their shadow."""
        at, steps, centred = len(self._tape.results), highest - lowest, codes - zero
        if steps > 0 and 0 not in codes.shape and (size := float((centred**2).mean()) ** 0.5) > 0:
            # A symmetric range is used in full if one of its halves is.
            is_symmetric = abs(zero - (lowest + highest) / 2).max() <= 1
            span = 2 * abs(centred).max() if is_symmetric else centred.max().clip(0) - centred.min().clip(None, 0)
            self._tape.spans[at] = Span(float(span) / steps, steps, 12**-0.5 / size)
        return codes.round() if at in self._rounding else codes

    def note_clamp(self, shape: tuple[int, ...], before: tuple[float, float], after: tuple[float, float]) -> None:
        """Of one that is skipped. Each has the least and the largest of the real codes."""
        clips, limits = max(after[0] - before[0], before[1] - after[1]) > _MOST_STEPS, self._limits_for(shape)
        if clips and (any(limits) or (limits and after[0] == 0)):
            self._tape.clipping.append(len(self._tape.results))

    def passes_gradients(self, op: str, when: When, operand: int) -> bool:
        """Whether the op tests codes against their range, for the derivative of a clamp that was skipped."""
        return (
            when.phase == "backward" and name_of(op) in ("ge", "le") and operand in self._codes and not self._clipping
        )

    def give_up(self) -> None:
        self._tape.is_unrounded = False

    def _limits_for(self, shape: tuple[int, ...]) -> list[float]:
        return [limit for limit, size in self._plan.limits if size == math.prod(shape)]


def _key(codes: Array) -> int:
    """The same for codes that are shifted, as to make them unsigned."""
    return hash((codes.astype(np.int32) - int(codes.min())).tobytes())
