"""Shows an analysis the tensors of one node, and runs that node again on others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorsan._onnx.tensors import Rerun, Tensor
from tensorsan._origin.evidence import ArrayInspector
from tensorsan._origin.inspector import Array
from tensorsan._origin.ops import Role, Rule


class NodeInspector(ArrayInspector):
    def __init__(self, rule: Rule, inputs: Sequence[Tensor], outputs: Sequence[Tensor], rerun: Rerun) -> None:
        """`inputs` starts with the event's inputs, in their order."""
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


def _usable(result: Any, output: Tensor, wide: bool) -> Array | None:
    if result is None or output.format is None or result.shape != output.array.shape:
        return None
    if not wide:
        return _in_numpy_dtype(result)
    # An attribute may fix the format of a result, which is then no wider than before.
    return np.asarray(result, np.float64) if result.itemsize > min(output.array.itemsize, 4) else None


def _in_numpy_dtype(array: Any) -> Array:
    return np.asarray(array, np.float32 if array.itemsize < 4 else None)
