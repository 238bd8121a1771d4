"""Code that runs without ops: higher-order ops and hand-written Triton kernels. Their results are counted."""

from __future__ import annotations

from types import FrameType
from typing import Any

from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.patches import Watch
from tensorsan._frontends.torch.plans import Plan, Way
from tensorsan._frontends.torch.recorder import AroundOp, Recorder
from tensorsan._frontends.torch.tensor_values import PendingOp
from tensorsan._trace.ops import OPAQUE
from tensorsan._trace.places import Place
from tensorsan._trace.records import ExternalWrite
from tensorsan._trace.values import DATA
from tensorsan._views.pytrees import flatten

_TRITON = Plan(None, "Triton kernel", OPAQUE, Way.RECORD, print)


def higher_order(recorder: Recorder, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
    op = _begin(recorder, plan, (args, kwargs), frame)
    result = yield None
    _finish(recorder, plan, op, result)


def triton_kernel(recorder: Recorder, frame: FrameType, kernel: Any, *args: Any, **kwargs: Any) -> Watch:
    """Nothing tells which arguments a kernel writes, so each is counted again when it is next read."""
    storages = recorder.storages
    given = [getattr(item, "base", item) for item in flatten((args, kwargs))]
    tensors = [item for item in given if isinstance(item, Tensor) and item.dtype in FORMATS]
    parts = [] if kwargs.get("warmup") else [part for tensor in tensors for part in storages.parts(tensor)]
    if parts:
        with recorder.lock:
            at = recorder.op_context.of(frame)
            target = recorder.capture.before(_TRITON, parts, parts) if recorder.capture else recorder
            storages = target.storages
            inputs = tuple(target.begin(_TRITON, [p for p in parts if not storages.never_written(p)], at).inputs)
            writer = ExternalWrite(f"Triton kernel {kernel.fn.__name__}", *at, "unseen_kernel", inputs)
            for part in parts:
                storages.expose(part, writer)
    del args, kwargs, given, tensors, parts
    yield


def describe(what: str, place: Place) -> str:
    return f"{what} at {place.line.file}:{place.line.line}" if place.line else what


def _begin(recorder: Recorder, plan: Plan, operands: Any, frame: FrameType | None) -> PendingOp | None:
    with recorder.session.record_tracer_errors(plan.name), recorder.lock, private.no_torch_function():
        tensors = [item for item in flatten(operands) if isinstance(item, Tensor)]
        with recorder.counter.batch():
            op = recorder.begin(plan, tensors, recorder.op_context.of(frame, plan.name))
        op.basis = DATA
        return op
    return None


def _finish(recorder: Recorder, plan: Plan, op: PendingOp | None, result: Any) -> None:
    if op is None:
        return
    with recorder.session.record_tracer_errors(plan.name), recorder.lock, private.no_torch_function():
        recorder.session.leave_unchecked(
            describe(plan.name, op.place), "its results were counted, but not the ops inside"
        )
        with recorder.counter.batch():
            recorder.finish(plan, op, (), flatten(result), ())
        recorder.pending.poll()
