"""Puts on a trace's tape the values that leave PyTorch without an op."""

from __future__ import annotations

import cmath
import contextlib
import sys
import threading
from types import FrameType

import torch
from torch import Tensor

from tensorsan import _saves
from tensorsan._frontends.saved_files import SAVED
from tensorsan._frontends.torch.buffers import Buffer
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.inspector import TensorInspector
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.patches import Watch
from tensorsan._frontends.torch.private import hides_ops, no_torch_function, unobserved
from tensorsan._frontends.torch.recorder import Recorder, current_recorder
from tensorsan._frontends.torch.storages import any_followed
from tensorsan._frontends.torch.tensor_values import TensorValue, Writer
from tensorsan._frontends.torch.ways_out import How, WayOut
from tensorsan._trace.ops import RECOUNT
from tensorsan._trace.records import ExternalWrite, UseKind

_READS = {How.PRINTED: "in a tensor that is printed", How.LISTED: "read with tolist()"}
_SHARED = "its memory was shared from here on, and code outside PyTorch wrote it some time later"


def recounted(recorder: Recorder, tensors: list[Tensor], at: At) -> list[TensorValue]:
    """What these tensors hold right now. On a GPU the censuses are still under way."""
    storages = recorder.storages
    # Censuses that are put off give no look at the elements.
    with contextlib.nullcontext() if recorder.options.sync else recorder.counter.batch():
        return [
            storages.recount(part, at) if part.dtype in FORMATS else storages.read(part, at)
            for tensor in tensors
            for part in storages.parts(tensor)
        ]


def fresh_values(recorder: Recorder, tensors: list[Tensor], at: At) -> list[TensorValue]:
    """What these tensors hold right now. The ops that made a non-finite value have been emitted."""
    found = recounted(recorder, tensors, at)
    # A finite value on the CPU is no reason to wait for a GPU.
    if not all(value.finite for value in found):
        recorder.pending.settle()
    elif not recorder.pending.idle:
        # Integers may have been chosen by a NaN, and reading them from a GPU waits anyway.
        recorder.pending.settle(wait=any(map(recorder.counter.is_late, tensors)))
    return found


def leaving(recorder: Recorder, frame: FrameType, way: WayOut, tensors: list[Tensor]) -> Watch:
    if way.how is How.SHARED:
        yield from _shared(recorder, frame, tensors, way.library)
        return
    if way.how in _READS:
        _read(recorder, frame, tensors[0], _READS[way.how])
    else:
        _export(recorder, frame, tensors, SAVED)
    with recorder.paused() if way.how is How.PRINTED else contextlib.nullcontext():
        yield


def made_an_element(recorder: Recorder, frame: FrameType, tensor: Tensor) -> Watch:
    """`torch.tensor(losses)` takes each as a Python number, with no op. The tensor that it makes inherits them."""
    number = yield
    if not cmath.isfinite(number) and hides_ops() and recorder.capture is None:
        with recorder.lock:
            values = fresh_values(recorder, [tensor], recorder.op_context.of(frame))
            recorder.elements.setdefault(threading.get_ident(), []).extend(values)
    elif recorder.pending.has_followed:
        storages = recorder.storages
        if hides_ops() and any(any_followed(storages.recorded(part)) for part in storages.parts(tensor)):
            _read(recorder, frame, tensor, "read as a Python number")


def _shared(recorder: Recorder, frame: FrameType, tensors: list[Tensor], library: str) -> Watch:
    storages = recorder.storages
    parts = [part for tensor in tensors for part in storages.parts(tensor)]
    records = [storages.record_of(part) for part in parts]
    # A new buffer is handed over to be filled.
    if not any(map(storages.never_written, parts)):
        _export(recorder, frame, tensors, f"in a tensor handed to {library}", to_numpy=library == "NumPy")
    yield
    with recorder.lock:
        at = recorder.op_context.of(frame)
        for part, record in zip(parts, records, strict=True):
            if part.dtype in FORMATS and not (isinstance(record, Buffer) and record.shared):
                writer: Writer = ExternalWrite(f"a write through {library}", *at, "unseen_kernel", (), _SHARED)
                storages.expose(part, writer).shared = True


def check_failed(array: object, path: str) -> None:
    """Inside a trace, a `ts.check` that fails is a symptom."""
    recorder = current_recorder()
    if recorder is None or not isinstance(array, Tensor):
        return
    with recorder.session.record_tracer_errors("a failed check"), recorder.lock, no_torch_function():
        at = recorder.op_context.of(sys._getframe())
        how = f"fails the check of {path or 'a tensor'}"
        recorder.pending.use(UseKind.CHECKED, fresh_values(recorder, [array], at), how, at, "check")
    recorder.session.deliver_news()


def _read(recorder: Recorder, frame: FrameType, tensor: Tensor, how: str) -> None:
    if recorder.capture is None:
        with recorder.lock:
            at = recorder.op_context.of(frame)
            for value in fresh_values(recorder, [tensor], at):
                answer = _answer(tensor) if value.suspect else None
                recorder.pending.use(UseKind.READ, [value], how, at, answer=answer)


def _export(recorder: Recorder, frame: FrameType, tensors: list[Tensor], how: str, *, to_numpy: bool = False) -> None:
    if recorder.capture is None:
        with recorder.lock:
            at = recorder.op_context.of(frame)
            for value in fresh_values(recorder, [_as_floats(recorder, tensor) for tensor in tensors], at):
                may_return = to_numpy and not value.finite and not _saves.SaveWatch().in_thread(frame)
                recorder.gave_to_numpy |= may_return
                if may_return:
                    inspector = TensorInspector(RECOUNT, (), tensors, {})
                    recorder.pending.use(UseKind.TO_NUMPY, [value], how, at, inspector=inspector)
                else:
                    recorder.pending.use(UseKind.EXPORT, [value], how, at)


def _as_floats(recorder: Recorder, tensor: Tensor) -> Tensor:
    """NumPy has no bfloat16 or float8, so programs hand those over as integers of the same width."""
    parts = [] if tensor.dtype in FORMATS else recorder.storages.parts(tensor)
    record = recorder.storages.record_of(parts[0]) if parts else None
    if (
        isinstance(record, TensorValue)
        and isinstance(dtype := record.dtype, torch.dtype)
        and dtype.itemsize == tensor.itemsize
    ):
        with unobserved():
            return parts[0].view(dtype)
    return tensor


def _answer(tensor: Tensor) -> bool | None:
    with unobserved():
        return bool(tensor) if tensor.dtype is torch.bool and tensor.numel() == 1 else None
