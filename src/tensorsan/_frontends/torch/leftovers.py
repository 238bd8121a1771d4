"""Finds non-finite values that sit in buffers, weights, gradients or other tensors, and that nothing has read."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.host_reads import fresh_values
from tensorsan._frontends.torch.names import live_objects
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.recorder import Recorder
from tensorsan._frontends.torch.tensor_values import TensorValue
from tensorsan._trace.records import UseKind


class Leftovers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._storages, self._pending = recorder, recorder.storages, recorder.pending
        self._seen: weakref.WeakSet[TensorValue] = weakref.WeakSet()
        """The non-finite values that were alive at the last look. A mask in a buffer is looked at only once."""

    def after_step(self, at: At) -> None:
        if not self._pending.non_finite <= self._seen:
            self._check_buffers(self._recorder.op_context.places.modules(), at)
            self._seen |= self._pending.non_finite

    def at_end(self, at: At) -> None:
        recorder = self._recorder
        self._storages.records.drop_dead()
        if not self._pending.non_finite and not self._storages.saw_kernels:
            return
        self._seen.clear()
        self._check_buffers(live_objects(torch.nn.Module), at)
        leaves = [t for t in live_objects(Tensor) if t.is_leaf and (t.requires_grad or type(t) is torch.nn.Parameter)]
        self._check_state(((leaf, "in a weight") for leaf in leaves), "state", at)
        self._check_state(((leaf.grad, "in a gradient") for leaf in leaves if leaf.grad is not None), "gradient", at)
        self._pending.use(UseKind.UNUSED, _unused(recorder.in_numpy), "in memory that NumPy shares", at)
        # A tensor in a dead cycle is not alive, but collecting takes too long to do every time.
        if recorder.options.is_block and _unused(self._pending.non_finite) and self._unused_tensors():
            gc.collect()
            values = _unused(fresh_values(recorder, self._unused_tensors(), at))
            self._pending.use(UseKind.UNUSED, values, "in a tensor that outlives the trace", at)

    def _unused_tensors(self) -> list[Tensor]:
        tensors = (each for each in live_objects(Tensor) if type(each) is Tensor and each.dtype in FORMATS)
        parts = (part for each in tensors for part in private.dense_parts(each) or ())
        return [part for part in parts if _unused(self._storages.recorded(part))]

    def _check_buffers(self, modules: Iterable[torch.nn.Module], at: At) -> None:
        buffers = (
            (buffer, f"in the buffer {name} of {type(module).__name__}")
            for module in modules
            if private.is_built(module) and not isinstance(module, torch.fx.GraphModule)
            for name, buffer in module.named_buffers(recurse=False)
        )
        self._check_state(buffers, "buffer", at)

    def _check_state(self, tensors: Iterable[tuple[Tensor, str]], kind: str, at: At) -> None:
        for tensor, where in tensors:
            if any(map(self._may_be_bad, self._storages.parts(tensor))):
                self._pending.use(UseKind.STATE, fresh_values(self._recorder, [tensor], at), where, at, kind)

    def _may_be_bad(self, tensor: Tensor) -> bool:
        values = self._storages.recorded(tensor)
        return self._storages.given_to_kernel(tensor) or any(each.bad and each not in self._seen for each in values)


def _unused(values: Iterable[TensorValue]) -> list[TensorValue]:
    return [value for value in values if value.counts.nan and not value.used]
