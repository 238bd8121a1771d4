"""Finds a NaN that a node turned into a finite number, on which the model's result then depends.

ONNX leaves open what most ops make of a NaN, so this is found by experiment. A node that takes a NaN and gives none is
run again with numbers in the NaN's place. The elements of its result that change depend on the NaN, and the same
experiment follows them through later nodes. A slice or a mask that leaves them out changes nothing.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorsan._analyses.blame.taints import Intent, Taint
from tensorsan._frontends.onnx import ops
from tensorsan._frontends.onnx.plan import Step
from tensorsan._frontends.onnx.tensors import Rerun, Tensor
from tensorsan._trace.values import NAN, Value

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Mask = NDArray[np.bool_]

# Each origin costs reruns of its own. Those beyond this many at one node are reported without being followed.
_MOST_FOLLOWED = 4


class DroppedNan(NamedTuple):
    step: Step
    taint: Taint

    @property
    def origin(self) -> object:
        return self.taint.birth.act.place, self.taint.birth.tensor


class DroppedNans:
    """Calls `report` once for each origin whose dropped NaN reaches a result, or can be followed no further."""

    def __init__(self, report: Callable[[DroppedNan], None]) -> None:
        self._report = report
        self._reported: set[object] = set()
        self._affected = weakref.WeakKeyDictionary[Tensor, dict[object, tuple[DroppedNan, "Mask"]]]()
        """For a live tensor, by origin: the elements that depend on a dropped NaN."""

    def computed(self, step: Step, inputs: Sequence[Tensor], outputs: Sequence[Tensor], rerun: Rerun) -> None:
        if step.op in ops.SHAPE_ONLY:
            return
        if self._affected:
            self._follow(step, inputs, outputs, rerun)
        for operand in dict.fromkeys(inputs):
            if operand.note.counts[0] and (finite := _without_nan(outputs)):
                for taint in _suspects(step.op, operand.note):
                    if (drop := DroppedNan(step, taint)).origin not in self._reported:
                        masks = {operand: _nans_of(operand, taint)}
                        self._pass_on(drop, _changed(step, inputs, masks, outputs, finite, rerun))

    def used(self, tensors: Sequence[Tensor]) -> None:
        """These are results, or go where they cannot be followed."""
        for tensor in tensors if self._affected else ():
            for drop, _ in self._affected.pop(tensor, {}).values():
                self._convict(drop)

    def stopped(self) -> None:
        """The run has ended early, so nothing shows that what is still alive would have been left out."""
        self.used(list(self._affected))

    def _follow(self, step: Step, inputs: Sequence[Tensor], outputs: Sequence[Tensor], rerun: Rerun) -> None:
        origins: dict[object, tuple[DroppedNan, dict[Tensor, Mask]]] = {}
        for tensor in inputs:
            for origin, (drop, mask) in self._affected.get(tensor, {}).items():
                if origin not in self._reported:
                    origins.setdefault(origin, (drop, {}))[1][tensor] = mask
        for number, (drop, masks) in enumerate(origins.values()):
            changed = _changed(step, inputs, masks, outputs, outputs, rerun) if number < _MOST_FOLLOWED else None
            self._pass_on(drop, changed)

    def _pass_on(self, drop: DroppedNan, changed: Mapping[Tensor, Mask] | None) -> None:
        # Integers are not followed: others in their place might be indices out of range, or enormous shapes.
        if changed is None or not all(tensor.format for tensor in changed):
            return self._convict(drop)
        for tensor, mask in changed.items():
            affected = self._affected.setdefault(tensor, {})
            first, earlier = affected.get(drop.origin, (drop, mask))
            affected[drop.origin] = first, earlier | mask
        return None

    def _convict(self, drop: DroppedNan) -> None:
        if drop.origin not in self._reported:
            self._reported.add(drop.origin)
            self._report(drop)


def _without_nan(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Booleans are how a graph tests for NaN, and the blame already follows integers that carry a flag."""
    arrays = [tensor for tensor in outputs if isinstance(tensor.array, np.ndarray) and tensor.array.dtype.kind != "b"]
    if any(tensor.note.counts[0] for tensor in arrays):
        return [tensor for tensor in arrays if tensor.format and not tensor.note.counts[0]]
    return [tensor for tensor in arrays if not tensor.note.flags]


def _nans_of(operand: Tensor, taint: Taint) -> Mask:
    value: Value = operand.note
    nans: Mask = np.isnan(operand.array)
    return nans if value.tags is None else nans & (value.tags == value.taints.index(taint))


def _suspects(op: str, operand: Value) -> list[Taint]:
    if op in ops.REPLACE_NAN:
        return []
    taints = [taint for taint in operand.taints if taint.kinds & NAN and taint.birth.intent < Intent.IGNORED]
    if op in ops.TAKE_MISSING_VALUES:
        return [s for s in taints if s.birth.intent is Intent.ACCIDENT or s.birth.cause == "bad_weight"]
    return [taint for taint in taints if taint.reportable] or taints[:1]


def _changed(
    step: Step,
    inputs: Sequence[Tensor],
    masks: Mapping[Tensor, Mask],
    outputs: Sequence[Tensor],
    wanted: Sequence[Tensor],
    rerun: Rerun,
) -> dict[Tensor, Mask] | None:
    """Return the elements of the wanted outputs that depend on the masked ones, or None if any of them may."""
    if not all(isinstance(each.array, np.ndarray) for each in wanted):
        return None
    changed: dict[Tensor, Mask] = {}
    for substitutes in _substitutes(masks, _largest(step, inputs)):
        results = rerun.run(substitutes)
        # A node that refuses a substitute reads those elements.
        if results is None or len(results) != len(outputs):
            return None
        for tensor, result in zip(outputs, results, strict=True):
            if tensor not in wanted:
                continue
            if result.shape != tensor.array.shape:
                return None
            differs = np.asarray(result != tensor.array)
            if tensor.format:
                differs &= ~np.isnan(tensor.array)
            if differs.any():
                changed[tensor] = differs | changed.get(tensor, differs)
    return changed


def _substitutes(masks: Mapping[Tensor, Mask], largest: float) -> Iterator[dict[Tensor, Any]]:
    """Zeros, small numbers, and numbers above and below all others. They differ, since a softmax ignores a shift.

    The small ones come first: if they set the size of a result, the experiment ends before a large one is tried.
    """
    random = np.random.default_rng(0)
    draws = {tensor: random.uniform(0.5, 1, np.count_nonzero(mask)) for tensor, mask in masks.items()}
    for scale in (0, 1, 2 * largest + 2, -2 * largest - 2):
        substitutes = {}
        for tensor, mask in masks.items():
            assert tensor.format is not None
            substitutes[tensor] = tensor.array.copy()
            substitutes[tensor][mask] = np.clip(scale * draws[tensor], -tensor.format.max, tensor.format.max)
        yield substitutes


def _largest(step: Step, inputs: Sequence[Tensor]) -> float:
    """The largest number that the node could compare an element with."""
    numbers = [tensor.note.max_abs for tensor in inputs]
    numbers += [abs(number) for each in step.node.attribute for number in (each.f, *each.floats)]
    return float(max(number for number in numbers if np.isfinite(number)))
