"""Shows an analysis the tensors of one node, and runs that node again on others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorsan._frontends.onnx.tensors import Rerun, Tensor
from tensorsan._trace.evidence import ArrayInspector
from tensorsan._trace.inspector import Array, Inspector
from tensorsan._trace.ops import Role, Rule
from tensorsan._trace.values import DATA, NEGINF, Event


def inspector_for(event: Event, inputs: Sequence[Tensor], outputs: Sequence[Tensor], rerun: Rerun) -> Inspector:
    """`inputs` starts with the event's inputs, in their order."""
    if _is_only_masking(event):
        return ArrayInspector(event.rule, [each.array for each in inputs], [each.array for each in outputs])
    return NodeInspector(event.rule, inputs, outputs, rerun)


class NodeInspector(ArrayInspector):
    def __init__(self, rule: Rule, inputs: Sequence[Tensor], outputs: Sequence[Tensor], rerun: Rerun) -> None:
        super().__init__(rule, [each.array for each in inputs], [each.array for each in outputs])
        self._inputs, self._outputs = inputs, outputs
        self._rerun = Rerun() if rule.role is Role.OPAQUE else rerun

    def operand(self, position: int) -> Array | None:
        return _in_numpy_dtype(self._inputs[position].array) if self._inputs[position].format else None

    def result(self, position: int) -> Array | None:
        return _in_numpy_dtype(self._outputs[position].array) if self._outputs[position].format else None

    def rerun(self, replaced: Mapping[int, Array], *, wide: bool = False) -> Sequence[Array | None] | None:
        substitutes = {self._inputs[position]: array for position, array in replaced.items()}
        results = self._rerun.wider(substitutes) if wide else self._rerun.run(substitutes)
        if results is None or len(results) != len(self._outputs):
            return None
        return [_usable(result, output, wide) for result, output in zip(results, self._outputs, strict=True)]


def _is_only_masking(event: Event) -> bool:
    """Whether an Add or a Cast only makes or passes on a mask that overflows to -Inf.

    Healthy float16 models do so in each layer. The counts explain it, so they pay for no copy and no rerun.
    """
    output, adds = event.outputs[0], event.rule.symbol == "+"
    if output.format is None or output.kinds != NEGINF or not (adds or event.rule.casts):
        return False
    masks = [value for value in event.inputs if value.taints]
    if not all(taint.birth.masklike for value in masks for taint in value.taints):
        return False
    at_limit = adds and any(value.max_abs == output.format.max for value in event.inputs)
    no_new = any(output.bad * value.size == value.bad * output.size for value in masks)
    return at_limit or no_new or output.basis != DATA


def _usable(result: Any, output: Tensor, wide: bool) -> Array | None:
    if result is None or output.format is None or result.shape != output.array.shape:
        return None
    if not wide:
        return _in_numpy_dtype(result)
    # An attribute may fix the format of a result, which is then no wider than before.
    return np.asarray(result, np.float64) if result.itemsize > min(output.array.itemsize, 4) else None


def _in_numpy_dtype(array: Any) -> Array:
    return np.asarray(array, np.float32 if array.itemsize < 4 else None)
