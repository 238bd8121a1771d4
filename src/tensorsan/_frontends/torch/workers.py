"""Carries a trace into new threads, and a value's origin from one process to another."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from tensorsan._analyses.blame.taints import Taint
from tensorsan._census import Counts
from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.dispatch import current_tracer
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.host_reads import fresh_values
from tensorsan._trace.frames import hide_own_frames
from tensorsan._trace.values import DATA
from tensorsan._trace.values import Value
from tensorsan._trace.places import When

if TYPE_CHECKING:
    from tensorsan._frontends.torch.patches import Watch
    from tensorsan._tracers.torch import Tracer


def thread_started(tracer: Tracer, frame: FrameType, thread: threading.Thread) -> Watch:
    run = thread.run

    def run_once() -> None:
        del thread.run
        run()

    if thread.ident is None and "run" not in vars(thread):
        thread.run = _traced(tracer, run_once)  # type: ignore[method-assign]
    yield


def job_submitted(tracer: Tracer, frame: FrameType, pool: Any, job: Any, /, *args: Any, **kwargs: Any) -> Watch:
    """A pool's threads may be older than the trace."""
    yield pool, _traced(tracer, job), *args


def _traced(tracer: Tracer, function: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*args: Any, **kwargs: Any) -> Any:
        enters = current_tracer() is None
        if enters:
            # Not `with mode`, which saves and restores flags that all threads share.
            private.swap_mode(None, tracer.mode)
            tracer.recorder.op_context.enter_thread()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise
        finally:
            if enters:
                private.swap_mode(tracer.mode, None)

    return traced


def send_origins() -> Callable[[], None]:
    """Have the tensors that a DataLoader's workers send say where their bad values were born."""
    ForkingPickler.register(Tensor, _reduce)
    return lambda: ForkingPickler.register(Tensor, reduce_tensor)


def _reduce(tensor: Tensor) -> Any:
    tracer = current_tracer()
    if tracer is None:
        return reduce_tensor(tensor)  # type: ignore[no-untyped-call]
    recorder = tracer.recorder
    bad = None
    if tensor.dtype in FORMATS and tensor.layout is torch.strided and tensor.is_cpu and not tensor.is_nested:
        with recorder.record_tracer_errors("a tensor sent to another process"), recorder.lock:
            at = recorder.op_context.of(sys._getframe())
            bad = next((value for value in fresh_values(recorder, [tensor], at) if value.taints), None)
    with tracer.paused():
        reduced = reduce_tensor(tensor)  # type: ignore[no-untyped-call]
    if bad is None or bad.size != tensor.numel():
        return reduced
    return _rebuild, (*reduced, bad.counts, bad.taints, torch.utils.data.get_worker_info() is not None)


def _rebuild(
    rebuild: Callable[..., Tensor], args: Any, counts: Counts, taints: tuple[Taint, ...], loaded: bool
) -> Tensor:
    tensor = rebuild(*args)
    tracer = current_tracer()
    if tracer is not None:
        recorder = tracer.recorder
        with recorder.record_tracer_errors("a tensor from another process"), recorder.lock:
            value = Value(recorder.storages.owner, FORMATS[tensor.dtype], tensor.shape, tensor.numel(), DATA)
            value.settle(counts).taints = taints
            for taint in taints:
                if loaded:
                    taint.birth.act = taint.birth.act._replace(when=When("input", tracer.steps))
                recorder.judge.ledger.enter(taint.birth)
            recorder.storages.write(tensor, value)
    return tensor
