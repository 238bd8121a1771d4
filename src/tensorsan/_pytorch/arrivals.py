"""Tensors whose values no op computed: literals, NumPy arrays, loaded files, and what other ranks send."""

from __future__ import annotations

import functools
import re
import threading
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tensorsan._origin.collectives import COLLECTIVE_PREFIX
from tensorsan._origin.memory import Buffer
from tensorsan._origin.tape import DATA, NARROW, NUMBERS, Value, When, Writer
from tensorsan._pytorch.dtypes import FORMATS
from tensorsan._pytorch.nests import flatten
from tensorsan._pytorch.places import Site
from tensorsan._pytorch.plans import Plan
from tensorsan._pytorch.recorder import AroundOp, Recorder
from tensorsan.formats import Format

_NAMES_NON_FINITE = re.compile(r"(?<![a-z])(inf|infinity|nan)(?![a-z])", re.IGNORECASE)
_LITERAL = re.compile(r"[tT]ensor\(\s*[\[(\s]*[-+]?[\d.](?!.*\bfor\b)", re.DOTALL)
_CONSTRUCTOR = re.compile(r"(?:tensor|asarray)\(")
_NUMBER = re.compile(r"(?<![\w.])\d+(?:_\d+)*\.?\d*(?:[eE][-+]?\d+)?")
_MOST_INPUTS = 4096
_FROM_ANOTHER_RANK = "it arrived from another rank; that rank's report has the origin"


def adopt(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
    tensor = args[0]
    resizes = "resize" in plan.name and tensor.layout is torch.strided
    size_before = tensor.untyped_storage().nbytes() if resizes else 0
    yield
    elements = recorder.elements.pop(threading.get_ident(), [])
    if tensor.dtype not in FORMATS or not tensor.numel():
        return
    with recorder.lock:
        storages = recorder.storages
        for part in storages.parts(tensor):
            if resizes and part.untyped_storage().nbytes() > size_before:
                storages.expose(part, Writer(plan.name, *recorder.whereabouts.of(frame), "unwritten_memory"))
            elif storages.record_of(part) is None:
                _enter(recorder, plan, part, elements, *recorder.whereabouts.of(frame))


def expand(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
    """A tensor is matched to its record by its size, so a part that is blown up to the whole needs a closer look."""
    result = yield
    if args[0].numel() != result.numel() and result.layout is torch.strided and result.dtype in FORMATS:
        with recorder.lock:
            record = recorder.storages.record_of(result)
            if isinstance(record, Value) and record.size == result.numel():
                recorder.storages.keep(result, recorder.storages.as_buffer(record))


def collective(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
    """A collective ends some time after its call, so its tensors are counted when they are next read."""
    result = yield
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
        writer = Writer(op, *recorder.whereabouts.of(frame), "bad_input", own, _FROM_ANOTHER_RANK, remote=True)
        for part in parts:
            storages.expose(part, writer)


def own_rank() -> int | None:
    distributed = torch.distributed
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else None


def ends_collective(recorder: Recorder, target: Any, source: Any) -> bool:
    """Gloo ends some collectives by copying from a buffer of its own, which must not hide whose result that is."""
    with recorder.owning_up("aten.copy_"):
        if all(isinstance(each, Tensor) and each.layout is torch.strided for each in (target, source)):
            record = recorder.storages.record_of(target)
            awaited = isinstance(record, Buffer) and record.stale and record.writer and record.writer.remote
            return bool(awaited) and recorder.storages.record_of(source) is None
    return False


def _enter(recorder: Recorder, plan: Plan, tensor: Tensor, elements: list[Value], site: Site, when: When) -> None:
    as_input = Writer(plan.name, site, When("input", when.step), "bad_input")
    if plan.name != "aten.lift_fresh":
        recorder.storages.expose(tensor, as_input._replace(op="load"))
    elif not tensor.untyped_storage().resizable():
        recorder.storages.expose(tensor, as_input._replace(op="from_numpy")).shared = True
    elif elements:
        writer = Writer("torch.tensor", site, when, "bad_input", tuple(elements[:_MOST_INPUTS]))
        recorder.storages.expose(tensor, writer)
    else:
        cause, cause_of_nan, basis = _read_literal(site.statement, FORMATS[tensor.dtype], scalar=tensor.dim() == 0)
        as_input = as_input._replace(op="torch.tensor")
        writer = as_input if cause == "bad_input" else Writer("a constant", site, when, cause)
        recorder.storages.expose(tensor, writer if cause_of_nan == cause else writer._replace(of_nan=as_input), basis)


@functools.lru_cache(maxsize=1024)
def _read_literal(source: str, format: Format, *, scalar: bool) -> tuple[str, str, int]:
    """Python numbers reach the tracer as a finished tensor. Only the source tells a constant from loaded data.

    Returns the cause of an Inf in it, that of a NaN, and its basis.
    """
    literal = scalar or bool(_LITERAL.search(source))
    if _NAMES_NON_FINITE.search(source):
        return "misused_sentinel", "misused_sentinel", NUMBERS if literal else DATA
    if literal and format.name in NARROW and any(float(text) > format.max for text in _NUMBER.findall(source)):
        return "cast_overflow", "cast_overflow", NUMBERS
    if not scalar:
        return "bad_input", "bad_input", NUMBERS if literal else DATA
    # An Inf in a variable is a bound. A NaN there is a marker in `x[mask] = fill`, and data in `torch.tensor(label)`.
    return "misused_sentinel", "bad_input" if _CONSTRUCTOR.search(source) else "misused_sentinel", NUMBERS
