"""Follows the finite, wrong numbers that an absorbed overflow leaves, to see whether the program discards them.

They are followed only through elementwise ops and moves. Any other use is harm, and so is a trail that just ends.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from tensorsan._analyses.blame.counts import MOVERS
from tensorsan._analyses.blame.elements import as_seen_by
from tensorsan._analyses.blame.shadows import Shadow, ShadowOp
from tensorsan._analyses.blame.taints import TracedSymptom, Trail
from tensorsan._analyses.blame.verdicts import Verdicts
from tensorsan._trace.inspector import Array, Inspector
from tensorsan._trace.ops import Role
from tensorsan._trace.thresholds import MOST_ELEMENTS, STEPS_OF_A_TRAIL
from tensorsan._trace.values import INF

_MOST_OPEN = 100


class WrongNumbers:
    def __init__(self, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self.open: list[Trail] = []
        """Those that are neither known to be harm, nor have been discarded."""

    def start(self, op: ShadowOp, symptom: TracedSymptom) -> None:
        """The op has absorbed an overflow."""
        inspector, output = _inspector_of(op), op.outputs[0]
        followable = op.rule.elementwise and op.when.phase == "forward" and len(self.open) < _MOST_OPEN
        mask = _absorbed_in(op, inspector) if inspector and followable else None
        if inspector is None or mask is None or not mask.any():
            self._verdicts.absorbed(symptom)
            return
        self.open.append(trail := Trail(symptom))
        output.layout = inspector.result_layout(0)
        output.wrong += ((trail, mask),)

    def pass_on(self, op: ShadowOp) -> None:
        # A discarded number has a gradient of zero, so the backward pass may compute with it.
        if op.when.phase == "backward":
            return
        for trail in dict.fromkeys(trail for value in op.inputs for trail, _ in value.wrong if not trail.closed):
            inspector = _inspector_of(op)
            mask = _wrong_in_result(op, inspector, trail) if inspector else None
            if inspector is None or mask is None:
                self._convict(trail)
            elif mask.any():
                op.outputs[0].layout = inspector.result_layout(0)
                op.outputs[0].wrong += ((trail, mask),)
                self._age(trail)
            elif trail in self.open:
                self.open.remove(trail)
                self._verdicts.handled(trail.symptom.taint, "became a wrong finite number, which was then left out")

    def used(self, value: Shadow) -> None:
        """The value is read, saved or trained on."""
        for trail, _ in value.wrong:
            if not trail.closed:
                self._convict(trail)

    def count_read(self) -> None:
        for trail in self.open.copy():
            self._age(trail)

    def close(self) -> None:
        """What has not been discarded by now is harm."""
        for trail in self.open.copy():
            self._convict(trail)

    def forget(self) -> None:
        self.open.clear()

    def _age(self, trail: Trail) -> None:
        trail.steps += 1
        if trail.steps > STEPS_OF_A_TRAIL:
            self._convict(trail)

    def _convict(self, trail: Trail) -> None:
        trail.closed = True
        if trail in self.open:
            self.open.remove(trail)
        self._verdicts.absorbed(trail.symptom)


def _inspector_of(op: ShadowOp) -> Inspector | None:
    return op.inspector if max(value.size for value in (*op.inputs, *op.outputs)) <= MOST_ELEMENTS else None


def _has_one_float_result(op: ShadowOp) -> bool:
    """Integers that come of a wrong number are a choice made by it."""
    return len(op.outputs) == 1 and op.outputs[0].format is not None


def _absorbed_in(op: ShadowOp, inspector: Inspector) -> Array | None:
    result = inspector.result(0)
    operands = [inspector.operand(at) for at, value in enumerate(op.inputs) if value.kinds & INF]
    known = [np.isinf(operand) for operand in operands if operand is not None]
    if result is None or not known or len(known) < len(operands):
        return None
    infinite = _broadcast(known, result.shape)
    return None if infinite is None else np.asarray(infinite & np.isfinite(result))


def _wrong_in_result(op: ShadowOp, inspector: Inspector, trail: Trail) -> Array | None:
    """None if the op does more than pass the wrong numbers on or leave them out, or if that cannot be told."""
    masks = {at: mask for at, value in enumerate(op.inputs) for own, mask in value.wrong if own is trail}
    if op.rule.role is Role.RECOUNT:
        return _in_view(op, inspector, masks)
    seen: dict[int, Array] = {}
    for at, mask in masks.items():
        layout = inspector.operand_layout(at)
        if layout is None or (own := as_seen_by(mask, op.inputs[at], layout, layout.shape)) is None:
            return None
        seen[at] = own
    if not any(mask.any() for mask in seen.values()):
        return np.zeros((), bool)
    if not _has_one_float_result(op):
        return None
    if op.rule.elementwise:
        return _broadcast(list(seen.values()), tuple(op.outputs[0].shape))
    return _moved(inspector, seen) if op.rule.role in MOVERS and not op.rule.skips_nan else None


def _moved(inspector: Inspector, masks: Mapping[int, Array]) -> Array | None:
    """Run the op again with NaN in the place of the wrong numbers, and see where it lands."""
    marked = {}
    for at, mask in masks.items():
        if (operand := inspector.operand(at)) is None:
            return None
        marked[at] = np.where(mask, np.nan, operand)
    result, (again, *_) = inspector.result(0), inspector.rerun(marked) or [None]
    if result is None or again is None or again.shape != result.shape:
        return None
    return np.asarray((again != result) & ~np.isnan(result))


def _in_view(op: ShadowOp, inspector: Inspector, masks: Mapping[int, Array]) -> Array | None:
    """A recount's inputs are the writes to its memory, newest first."""
    view, output = inspector.result_layout(0), op.outputs[0]
    layouts = {
        at: layout for at, value in enumerate(op.inputs) if (layout := value.layout or inspector.operand_layout(at))
    }
    if view is None or any(at not in layouts or op.inputs[at].format is not output.format for at in masks):
        return None
    if (end := max(layout.end for layout in (view, *layouts.values()))) > MOST_ELEMENTS:
        return None
    storage = np.zeros(end, bool)
    for at in sorted(layouts, reverse=True):
        if op.inputs[at].format is output.format:
            layouts[at].view_of(storage)[...] = masks.get(at, False)
    return view.view_of(storage).copy()


def _broadcast(masks: list[Array], shape: tuple[int, ...]) -> Array | None:
    try:
        return np.broadcast_to(functools.reduce(np.logical_or, masks), shape)
    except ValueError:
        return None
