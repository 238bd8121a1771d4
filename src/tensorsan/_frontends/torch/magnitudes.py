"""Each weight's and gradient's largest magnitude after a step, from the censuses that the tape has taken anyway."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tensorsan._frontends.torch.names import outermost, weight_names
from tensorsan._frontends.torch.recorder import Recorder
from tensorsan._frontends.torch.tensor_values import TensorValue
from tensorsan._trace.records import LayerPeaks

Peak = float | TensorValue | None
"""A tensor's largest magnitude, or its value, or None if there is no record of it."""


def largest(peaks: Sequence[Peak]) -> float:
    """Infinite if any is not finite."""
    values = [each for each in peaks if isinstance(each, TensorValue)]
    bounds = [each.max_abs if each.finite else math.inf for each in values]
    return max([0.0, *bounds, *(each for each in peaks if isinstance(each, float))])


class StepPeaks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._names: weakref.WeakKeyDictionary[object, list[str]] = weakref.WeakKeyDictionary()

    def take(self, kind: str, step: int, optimizer: object, weights: Sequence[Tensor]) -> Callable[[], list[Peak]]:
        """Of the "weight"s or their "gradient"s as they are now. Call the result once they have been counted."""
        names = self._names.get(optimizer, [])
        if len(names) != len(weights):
            models = outermost(self._recorder.op_context.places.modules())
            names = self._names[optimizer] = weight_names(weights, models)
        records, session = self._recorder.storages.records, self._recorder.session
        tensors = [weight.grad for weight in weights] if kind == "gradient" else weights
        snapshot, serials = records.snapshot(tensors), records.serials(tensors)
        others = [None if serial else self._value_of(each) for each, serial in zip(tensors, serials, strict=True)]

        def emit() -> list[Peak]:
            found = [other or peak for peak, other in zip(snapshot(), others, strict=True)]
            counted, peaks = [], []
            for name, peak in zip(names, found, strict=True):
                if isinstance(peak, TensorValue) and peak.exact:
                    peak = peak.max_abs if peak.finite else math.nan if peak.counts.nan else math.inf
                if isinstance(peak, float):
                    counted.append(name)
                    peaks.append(peak)
            session.emit(LayerPeaks(kind, step, counted, peaks))
            return found

        return emit

    def _value_of(self, tensor: Tensor | None) -> TensorValue | None:
        if tensor is None or type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
            return None
        value = self._recorder.storages.record_of(tensor)
        return value if type(value) is TensorValue and value.size == tensor.numel() else None
