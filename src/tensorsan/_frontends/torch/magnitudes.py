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

    def add(self, step: int, optimizer: object, weights: Sequence[Tensor]) -> None:
        """The tape must have settled."""
        names = self._names.get(optimizer, [])
        if len(names) != len(weights):
            models = outermost(self._recorder.op_context.places.modules())
            names = self._names[optimizer] = weight_names(weights, models)
        self._add("weight", step, names, weights)
        self._add("gradient", step, names, [weight.grad for weight in weights])

    def _add(self, kind: str, step: int, names: list[str], tensors: Sequence[Tensor | None]) -> None:
        counted, peaks = [], []
        for name, tensor, peak in zip(names, tensors, self._recorder.storages.records.peaks(tensors), strict=True):
            if peak is not None:
                counted.append(name)
                peaks.append(peak)
            elif (type(tensor) is Tensor or type(tensor) is torch.nn.Parameter) and tensor.layout is torch.strided:
                value = self._recorder.storages.record_of(tensor)
                if type(value) is TensorValue and value.size == tensor.numel() and value.exact:
                    counted.append(name)
                    peaks.append(value.max_abs if value.finite else math.nan if value.counts.nan else math.inf)
        self._recorder.session.emit(LayerPeaks(kind, step, counted, peaks))
