"""Shows an analysis the tensors of one node, and runs that node again on others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorsan._frontends.onnx.tensors import GraphTensor, Rerunner
from tensorsan._trace.evidence import ArrayInspector
from tensorsan._trace.inspector import Array
from tensorsan._trace.ops import Rule


class NodeInspector(ArrayInspector):
    def __init__(
        self,
        rule: Rule,
        read: Sequence[GraphTensor],
        outputs: Sequence[GraphTensor],
        rerun: Rerunner,
        unread: Sequence[GraphTensor] = (),
    ) -> None:
        """The `unread` operands come last, and are no part of the evidence."""
        super().__init__(rule, [each.array for each in read], [each.array for each in outputs])
        self._inputs, self._outputs, self._rerun = (*read, *unread), outputs, rerun

    def operand(self, position: int) -> Array | None:
        return _in_numpy_dtype(self._inputs[position].array)

    def result(self, position: int) -> Array | None:
        return _in_numpy_dtype(self._outputs[position].array)

    def rerun(self, replaced: Mapping[int, Array], *, wide: bool = False) -> Sequence[Array | None] | None:
        substitutes = {self._inputs[position]: array for position, array in replaced.items()}
        results = self._rerun.wider(substitutes) if wide else self._rerun.run(substitutes)
        if results is None or len(results) != len(self._outputs):
            return None
        return [_usable(result, output, wide) for result, output in zip(results, self._outputs, strict=True)]

    def count_up_to(self, position: int, magnitude: float) -> int | None:
        return int(np.count_nonzero(np.abs(self._outputs[position].array) <= magnitude))

    def operand_is_among(self, position: int, numbers: Sequence[float]) -> bool | None:
        operand = self.operand(position)
        return None if operand is None else bool(np.isin(operand, numbers).all())


def _usable(result: Any, output: GraphTensor, wide: bool) -> Array | None:
    if not isinstance(result, np.ndarray | np.generic) or result.shape != output.value.shape:
        return None
    if not wide:
        return _in_numpy_dtype(result)
    # An attribute may fix the format of a result, which is then no wider than before.
    is_wider = output.format is not None and result.itemsize > min(output.array.itemsize, 4)
    return np.asarray(result, np.float64) if is_wider else None


def _in_numpy_dtype(array: Any) -> Array | None:
    if not isinstance(array, np.ndarray | np.generic):
        return None
    return np.asarray(array, str if array.dtype.kind in "OSU" else np.float32 if array.itemsize < 4 else None)
