"""Carries a trace into new threads, and a value's origin from one process to another."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from tensorsan._census import Counts
from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.host_reads import fresh_values
from tensorsan._frontends.torch.recorder import Recorder, current_recorder
from tensorsan._frontends.torch.tensor_values import TensorValue
from tensorsan._trace.frames import hide_own_frames
from tensorsan._trace.places import When
from tensorsan._trace.records import Received
from tensorsan._trace.values import DATA

_traces: weakref.WeakKeyDictionary[threading.Thread, int] = weakref.WeakKeyDictionary()
"""By thread: how many traces have been carried into it."""


def is_traced(thread: threading.Thread) -> bool:
    """Whether a trace has been carried into the thread, also if it is paused."""
    return _traces.get(thread, 0) > 0


def carried(recorder: Recorder, function: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*args: Any, **kwargs: Any) -> Any:
        enters = current_recorder() is None and not recorder.stopped
        thread = threading.current_thread()
        if enters:
            recorder.interceptor.enter()
            recorder.op_context.nodes.enter_thread()
            _traces[thread] = _traces.get(thread, 0) + 1
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise
        finally:
            if enters:
                recorder.interceptor.leave()
                _traces[thread] -= 1

    return traced


def send_origins() -> Callable[[], object]:
    """Have the tensors that a DataLoader's workers send say where their bad values were born."""
    reducers = private.reducers()
    before = reducers[Tensor]
    ForkingPickler.register(Tensor, _reduce)
    return lambda: reducers[Tensor] is _reduce and ForkingPickler.register(Tensor, before)


def _reduce(tensor: Tensor) -> Any:
    recorder = current_recorder()
    if recorder is None:
        return reduce_tensor(tensor)  # type: ignore[no-untyped-call]
    origins = None
    if tensor.dtype in FORMATS and tensor.layout is torch.strided and tensor.is_cpu and not tensor.is_nested:
        with recorder.session.record_tracer_errors("a tensor sent to another process"), recorder.lock:
            for value in fresh_values(recorder, [tensor], recorder.op_context.of(sys._getframe())):
                if value.bad and value.size == tensor.numel():
                    origins = value.counts, recorder.session.pack(value)
    with recorder.paused():
        reduced = reduce_tensor(tensor)  # type: ignore[no-untyped-call]
    if origins is None:
        return reduced
    return _rebuild, (*reduced, *origins, torch.utils.data.get_worker_info() is not None)


def _rebuild(
    rebuild: Callable[..., Tensor], args: Any, counts: Counts, packed: tuple[bytes, ...], loaded: bool
) -> Tensor:
    tensor = rebuild(*args)
    if recorder := current_recorder():
        with recorder.session.record_tracer_errors("a tensor from another process"), recorder.lock:
            value = TensorValue(recorder.owner, FORMATS[tensor.dtype], tensor.shape, tensor.numel(), DATA)
            recorder.pending.non_finite.add(value.settle(counts))
            recorder.session.emit(Received(value, packed, When("input", recorder.op_context.step) if loaded else None))
            recorder.storages.write(tensor, value)
    return tensor
