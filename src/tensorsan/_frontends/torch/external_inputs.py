"""Tensors whose values no op computed: literals, NumPy arrays, loaded files, and what other ranks send."""

from __future__ import annotations

import math
import sys
import threading
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorsan._frontends.torch.buffers import Buffer
from tensorsan._frontends.torch.call_sites import Site
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.plans import Plan
from tensorsan._frontends.torch.private import to_numpy, unobserved
from tensorsan._frontends.torch.recorder import AroundOp, Recorder
from tensorsan._frontends.torch.storages import DATA_SET
from tensorsan._frontends.torch.tensor_values import TensorValue, Writer
from tensorsan._report.collectives import COLLECTIVE_PREFIX
from tensorsan._trace.places import When
from tensorsan._trace.records import ExternalWrite
from tensorsan._trace.values import DATA, NARROW, NUMBERS
from tensorsan._views.pytrees import flatten

_MOST_CONSTANTS = 256
_MOST_INPUTS = 4096
_FROM_ANOTHER_RANK = "it arrived from another rank; that rank's report has the origin"


def adopt(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
    tensor = args[0]
    resizes = "resize" in plan.name and tensor.layout is torch.strided
    size_before = tensor.untyped_storage().nbytes() if resizes else 0
    yield None
    elements = recorder.elements.pop(threading.get_ident(), [])
    if tensor.dtype not in FORMATS or not tensor.numel():
        return
    with recorder.lock:
        storages = recorder.storages
        for part in storages.parts(tensor):
            if resizes and part.untyped_storage().nbytes() > size_before:
                storages.expose(part, ExternalWrite(plan.name, *recorder.op_context.of(frame), "unwritten_memory"))
            elif storages.record_of(part) is None:
                _enter(recorder, plan, part, elements, *recorder.op_context.of(frame))


def collective(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
    """A collective ends some time after its call, so its tensors are counted when they are next read."""
    result = yield None
    if "wait" in plan.name or "_wrap_" in plan.name:
        return
    with recorder.lock:
        storages = recorder.storages
        tensors = [item for item in flatten((args, result)) if isinstance(item, Tensor) and item.dtype in FORMATS]
        parts = [part for tensor in tensors for part in storages.parts(tensor)]
        # What one collective writes, the next may take up before anything has read it.
        unread = [record for part in parts if isinstance(record := storages.record_of(part), Buffer) and record.stale]
        known = [value for part in parts for value in storages.recorded(part)]
        known += [value for record in unread if record.writer for value in record.writer.inputs]
        own = tuple(dict.fromkeys(value for value in known if not value.finite))[:_MOST_INPUTS]
        op = COLLECTIVE_PREFIX + plan.name.partition(".")[2]
        writer = ExternalWrite(op, *recorder.op_context.of(frame), "bad_input", own, _FROM_ANOTHER_RANK, remote=True)
        for part in parts:
            storages.expose(part, writer)


def own_rank() -> int | None:
    distributed = torch.distributed
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else None


def copy_into(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
    """Gloo ends some collectives by copying from a buffer of its own, which must not hide whose result that is."""
    if all(isinstance(each, Tensor) and each.layout is torch.strided and not each.is_nested for each in args[:2]):
        record = recorder.storages.record_of(args[0])
        awaited = isinstance(record, Buffer) and record.stale and record.writer and record.writer.remote
        if awaited and recorder.storages.record_of(args[1]) is None:
            return
    yield from recorder.record(plan, args, kwargs, frame)


def _enter(recorder: Recorder, plan: Plan, tensor: Tensor, elements: list[TensorValue], site: Site, when: When) -> None:
    as_input: Writer = ExternalWrite(plan.name, site, When("input", when.step), "bad_input")
    if plan.name != "aten.lift_fresh":
        recorder.storages.expose(tensor, as_input._replace(op="load"))
    elif not tensor.untyped_storage().resizable():
        recorder.storages.expose(tensor, as_input._replace(op="from_numpy")).shared = True
    elif elements:
        writer = ExternalWrite("torch.tensor", site, when, "bad_input", tuple(elements[:_MOST_INPUTS]))
        recorder.storages.expose(tensor, writer)
    else:
        recorder.storages.expose(tensor, *_python_numbers(tensor, site, when))
    # What comes back from NumPy may be cut down before any op reads it.
    if recorder.gave_to_numpy and plan.name == "aten.lift_fresh" and tensor.numel() <= DATA_SET:
        recorder.storages.recount(tensor, (site, when))


def _python_numbers(tensor: Tensor, site: Site, when: When) -> tuple[Writer, int]:
    """The writer of a tensor that was made of Python numbers, and its basis. No op shows where they came from."""
    as_input: Writer = ExternalWrite("torch.tensor", site, When("input", when.step), "bad_input", python_numbers=True)
    format = FORMATS[tensor.dtype]
    too_large = format.name in NARROW and any(format.max < number < math.inf for number in site.constants)
    # Only a constant that does not fit is worth a wait for a GPU.
    literal = tensor.dim() == 0 or ((tensor.is_cpu or too_large) and _holds_only_constants(tensor, site))
    basis = NUMBERS if literal else DATA
    if literal and too_large:
        return ExternalWrite("a constant", site, when, "cast_overflow", of_nan=as_input), basis
    # A lone Inf is a bound. A lone NaN is a marker in `x[mask] = fill`, and data in `torch.tensor(label)`.
    if tensor.dim() == 0:
        of_nan = None if site.is_item_assignment else as_input
        return ExternalWrite("a constant", site, when, "misused_sentinel", of_nan=of_nan), basis
    return as_input, basis


def _holds_only_constants(tensor: Tensor, site: Site) -> bool:
    """Whether each finite number in it is a constant of the calling function, as far as its format keeps it."""
    if tensor.numel() > _MOST_CONSTANTS or not site.constants:
        return False
    with unobserved():
        numbers = np.abs(to_numpy(tensor.to("cpu", torch.complex128))).reshape(-1, 1)
    written = np.fromiter((each for each in site.constants if each < sys.float_info.max), float)
    matches = np.abs(numbers - written) <= FORMATS[tensor.dtype].eps * written
    return bool((matches.any(1) | ~np.isfinite(numbers[:, 0])).all())
