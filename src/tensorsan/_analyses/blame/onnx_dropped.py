"""Finds a NaN that a node turned into a finite number, on which the model's result then depends.

ONNX leaves open what most ops make of a NaN, so this is found by experiment. A node that takes a NaN and gives none is
run again with numbers in the NaN's place. The elements of its result that change depend on the NaN, and the same
experiment follows them through later nodes. A slice or a mask that leaves them out changes nothing.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorsan._analyses.blame.shadows import Shadow, Shadows
from tensorsan._analyses.blame.taints import Intent, Taint
from tensorsan._analyses.blame.verdicts import Verdicts
from tensorsan._trace.inspector import Array, Inspector
from tensorsan._trace.onnx_records import NodeOp
from tensorsan._trace.places import Place, When
from tensorsan._trace.values import MASKS, NAN, Value

# Each origin costs reruns of its own. Those beyond this many at one node are reported without being followed.
_MOST_FOLLOWED = 4

Masks = Mapping[Value, Array]
"""Some of the elements of each value."""


class DroppedNan(NamedTuple):
    op: str
    place: Place
    when: When
    taint: Taint

    @property
    def origin(self) -> object:
        return self.taint.birth.link.place, self.taint.birth.tensor


class DroppedNans:
    """Reports each origin once whose dropped NaN reaches a result, or can be followed no further."""

    def __init__(self, shadows: Shadows, verdicts: Verdicts) -> None:
        self._shadows, self._verdicts = shadows, verdicts
        self._reported: set[object] = set()
        self._affected = weakref.WeakKeyDictionary[Value, dict[object, tuple[DroppedNan, Array]]]()
        """For a live value, by origin: the elements that depend on a dropped NaN."""

    def computed(self, op: NodeOp) -> None:
        if op.for_loop:  # following a loop's own slicing would copy the whole operand in each turn
            self.used(op.inputs)
            return
        if self._affected:
            self._follow(op)
        for operand in dict.fromkeys(_operands(op)):
            if operand.counts.nan and (finite := self._without_nan(op)):
                shadow = self._shadows.of(operand)
                for taint in _suspects(op, shadow):
                    if (drop := DroppedNan(op.name, op.place, op.when, taint)).origin not in self._reported:
                        self._pass_on(drop, _changed(op, {operand: _nans_of(op, operand, shadow, taint)}, finite))

    def used(self, values: Iterable[Value]) -> None:
        """These are results, or go where they cannot be followed."""
        for value in values if self._affected else ():
            for drop, _ in self._affected.pop(value, {}).values():
                self._convict(drop)

    def stopped(self, alive: Iterable[Value]) -> None:
        """The run has ended early, so nothing shows that what is still alive would have been left out."""
        left = set(alive)
        self.used([value for value in self._affected if value in left])

    def _follow(self, op: NodeOp) -> None:
        origins: dict[object, tuple[DroppedNan, dict[Value, Array]]] = {}
        for value in _operands(op):
            for origin, (drop, mask) in self._affected.get(value, {}).items():
                if origin not in self._reported:
                    origins.setdefault(origin, (drop, {}))[1][value] = mask
        for number, (drop, masks) in enumerate(origins.values()):
            self._pass_on(drop, _changed(op, masks, range(len(op.outputs))) if number < _MOST_FOLLOWED else None)

    def _pass_on(self, drop: DroppedNan, changed: Masks | None) -> None:
        # Integers are not followed: others in their place might be indices out of range, or enormous shapes.
        if changed is None or not all(value.format for value in changed):
            self._convict(drop)
            return
        for value, mask in changed.items():
            affected = self._affected.setdefault(value, {})
            first, earlier = affected.get(drop.origin, (drop, mask))
            affected[drop.origin] = first, earlier | mask

    def _convict(self, drop: DroppedNan) -> None:
        if drop.origin not in self._reported:
            self._reported.add(drop.origin)
            what = f"NaN turned into a finite number by {drop.op}"
            self._verdicts.harm("choice", what, drop.place, drop.when, drop.taint)

    def _without_nan(self, op: NodeOp) -> list[int]:
        """The positions of the outputs that may hide a NaN.

        Booleans are how a graph tests for NaN, and the blame already follows integers that carry a flag.
        """
        if any(value.counts.nan for value in op.outputs):
            return [at for at, value in enumerate(op.outputs) if value.format and not value.counts.nan]
        return [
            at
            for at, value in enumerate(op.outputs)
            if not self._shadows.of(value).flags
            and (value.format or (value.basis != MASKS and _inspector(op).result(at) is not None))
        ]


def _inspector(op: NodeOp) -> Inspector:
    assert op.inspector is not None
    return op.inspector


def _operands(op: NodeOp) -> list[Value]:
    return [*op.inputs, *op.other_inputs]


def _array_of(op: NodeOp, operand: Value) -> Array:
    array = _inspector(op).operand(_operands(op).index(operand))
    assert array is not None
    return array


def _nans_of(op: NodeOp, operand: Value, shadow: Shadow, taint: Taint) -> Array:
    nans: Array = np.isnan(_array_of(op, operand))
    return nans if shadow.tags is None else nans & (shadow.tags == shadow.taints.index(taint))


def _suspects(op: NodeOp, operand: Shadow) -> list[Taint]:
    if op.rule.scrubs:
        return []
    taints = [taint for taint in operand.taints if taint.kinds & NAN and taint.birth.intent < Intent.IGNORED]
    if op.takes_missing:
        return [each for each in taints if each.birth.intent is Intent.ACCIDENT or each.birth.cause == "bad_weight"]
    return [taint for taint in taints if taint.reportable] or taints[:1]


def _changed(op: NodeOp, masks: Masks, wanted: Sequence[int]) -> Masks | None:
    """The elements of the wanted outputs that depend on the masked ones, or None if any of them may."""
    inspector = _inspector(op)
    found = {at: array for at in wanted if (array := inspector.result(at)) is not None}
    if len(found) < len(wanted):
        return None
    changed: dict[Value, Array] = {}
    for substitutes in _substitutes(op, masks):
        results = inspector.rerun(substitutes)
        for at, array in found.items():
            # A node that refuses a substitute, or gives another shape for it, reads those elements.
            if results is None or results[at] is None:
                return None
            output, differs = op.outputs[at], np.asarray(results[at] != array)
            if output.counts.nan:
                differs &= ~np.isnan(array)
            if differs.any():
                changed[output] = differs | changed.get(output, differs)
    return changed


def _substitutes(op: NodeOp, masks: Masks) -> Iterator[dict[int, Array]]:
    """Zeros, small numbers, and numbers above and below all others. They differ, since a softmax ignores a shift.

    The small ones come first: if they set the size of a result, the experiment ends before a large one is tried.
    """
    operands, random = _operands(op), np.random.default_rng(0)
    largest = max(op.largest_attribute, *(value.max_abs for value in operands))
    draws = {value: random.uniform(0.5, 1, np.count_nonzero(mask)) for value, mask in masks.items()}
    for scale in (0, 1, 2 * largest + 2, -2 * largest - 2):
        substitutes = {}
        for value, mask in masks.items():
            assert value.format is not None
            array = substitutes[operands.index(value)] = _array_of(op, value).copy()
            array[mask] = np.clip(scale * draws[value], -value.format.max, value.format.max)
        yield substitutes
