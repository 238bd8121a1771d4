"""Each weight's and gradient's largest magnitude after a step, from the censuses that the tape has taken anyway."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from tensorsan._frontends.torch.names import outermost, weight_names
from tensorsan._frontends.torch.recorder import Recorder
from tensorsan._frontends.torch.tensor_values import TensorValue
from tensorsan._trace.records import LayerPeaks


class StepPeaks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._names: weakref.WeakKeyDictionary[object, list[str]] = weakref.WeakKeyDictionary()

    def add(self, kind: str, step: int, optimizer: object, weights: Sequence[Tensor]) -> float:
        """Of the "weight"s or their "gradient"s, which must have been counted. Returns a bound on all of them."""
        names = self._names.get(optimizer, [])
        if len(names) != len(weights):
            models = outermost(self._recorder.op_context.places.modules())
            names = self._names[optimizer] = weight_names(weights, models)
        tensors = [weight.grad if kind == "gradient" else weight for weight in weights]
        counted, peaks, bounds = [], [], [0.0]
        for name, tensor, peak in zip(names, tensors, self._recorder.storages.records.peaks(tensors), strict=True):
            if peak is None and tensor is not None:
                value = self._value_of(tensor)
                bounds.append(value.max_abs if value and value.finite else math.inf)
                if value and value.exact:
                    peak = value.max_abs if value.finite else math.nan if value.counts.nan else math.inf
            if peak is not None:
                counted.append(name)
                peaks.append(peak)
        self._recorder.session.emit(LayerPeaks(kind, step, counted, peaks))
        return max(bounds + peaks)

    def _value_of(self, tensor: Tensor) -> TensorValue | None:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
            return None
        value = self._recorder.storages.record_of(tensor)
        return value if type(value) is TensorValue and value.size == tensor.numel() else None
