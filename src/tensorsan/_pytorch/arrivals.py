"""Tensors whose values no op computed: literals, NumPy arrays, loaded files, and what other ranks send."""

from __future__ import annotations

import functools
import re
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tensorsan._origin.tape import DATA, NUMBERS, When, Writer
from tensorsan._pytorch.counter import FORMATS
from tensorsan._pytorch.places import Site
from tensorsan._pytorch.plans import Plan
from tensorsan._pytorch.recorder import Recorder, flatten

_NAMES_NON_FINITE = re.compile(r"(?<![a-z])(inf|infinity|nan)(?![a-z])", re.IGNORECASE)
_LITERAL = re.compile(r"[tT]ensor\(\s*[\[(\s]*[-+]?[\d.](?!.*\bfor\b)", re.DOTALL)
_NUMBER = re.compile(r"(?<![\w.])\d[\d_]*\.?\d*(?:[eE][-+]?\d+)?")
_FROM_ANOTHER_RANK = "it arrived from another rank; that rank's report has the origin"


def adopt(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> Any:
    tensor = args[0]
    resizes = "resize" in plan.name and tensor.layout is torch.strided
    size_before = tensor.untyped_storage().nbytes() if resizes else 0
    result = plan.call(*args, **kwargs)
    if tensor.dtype not in FORMATS:
        return result
    with recorder.owning_up(plan.name), recorder.lock:
        storages = recorder.storages
        for part in storages.parts(tensor):
            if resizes and part.untyped_storage().nbytes() > size_before:
                storages.expose(part, Writer(plan.name, *recorder.whereabouts.of(frame), "unwritten_memory"))
            elif storages.record_of(part) is None:
                _enter(recorder, plan, part, *recorder.whereabouts.of(frame))
    return result


def collective(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> Any:
    """A collective ends some time after its call, so its tensors are counted when they are next read."""
    result = plan.call(*args, **kwargs)
    if "wait" in plan.name:
        return result
    with recorder.owning_up(plan.name), recorder.lock:
        storages = recorder.storages
        tensors = [item for item in flatten((args, result)) if isinstance(item, Tensor) and item.dtype in FORMATS]
        parts = [part for tensor in tensors for part in storages.parts(tensor)]
        own = tuple(value for part in parts for value in storages.recorded(part))
        op = "c10d." + plan.name.partition(".")[2]
        writer = Writer(op, *recorder.whereabouts.of(frame), "unseen_kernel", own, _FROM_ANOTHER_RANK)
        for part in parts:
            storages.expose(part, writer)
    return result


def _enter(recorder: Recorder, plan: Plan, tensor: Tensor, site: Site, when: When) -> None:
    as_input = Writer(plan.name, site, When("input", when.step), "bad_input")
    if plan.name != "aten.lift_fresh":
        recorder.storages.expose(tensor, as_input._replace(op="load"))
    elif not tensor.untyped_storage().resizable():
        recorder.storages.expose(tensor, as_input._replace(op="from_numpy")).shared = True
    else:
        cause, basis = _read_literal(site.statement, FORMATS[tensor.dtype].max, scalar=tensor.dim() == 0)
        writer = (
            as_input._replace(op="torch.tensor") if cause == "bad_input" else Writer("a constant", site, when, cause)
        )
        recorder.storages.expose(tensor, writer, basis)


@functools.lru_cache(maxsize=1024)
def _read_literal(source: str, limit: float, *, scalar: bool) -> tuple[str, int]:
    """Python numbers reach the tracer as a finished tensor. Only the source tells a constant from loaded data."""
    literal = scalar or bool(_LITERAL.search(source))
    if _NAMES_NON_FINITE.search(source):
        return "misused_sentinel", NUMBERS if literal else DATA
    if literal and limit < 1e30 and any(float(text.replace("_", "")) > limit for text in _NUMBER.findall(source)):
        return "cast_overflow", NUMBERS
    return "misused_sentinel" if scalar else "bad_input", NUMBERS if literal else DATA
