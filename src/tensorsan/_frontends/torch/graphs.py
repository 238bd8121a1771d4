"""CUDA graphs. Nothing is added to one; what it writes is counted when it is next read.

Under `--eager` a graph also keeps a copy of each op's results, and those are counted after every replay.
"""

from __future__ import annotations

import weakref
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.call_sites import Site
from tensorsan._frontends.torch.compiled_code import describe
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.patches import Watch
from tensorsan._frontends.torch.plans import Plan, Way, values_of
from tensorsan._frontends.torch.recorder import AroundOp, Recorder
from tensorsan._frontends.torch.tensor_values import TensorValue
from tensorsan._trace.ops import Role
from tensorsan._trace.places import When
from tensorsan._trace.records import ExternalWrite
from tensorsan._views.pytrees import flatten

_MAKE_VALUES = Way.RECORD, Way.FOREACH, Way.COPY_INTO


class _Op(NamedTuple):
    plan: Plan
    site: Site
    when: When
    operands: list[Any]
    results: list[tuple[Tensor, Tensor]]
    """Each with its copy, which later ops of the graph cannot overwrite."""


class Capture:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._written: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._read: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._ops: list[_Op] = []

    def record(self, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> AroundOp:
        recorder = self._recorder
        result = yield None
        with recorder.session.record_tracer_errors(plan.name):
            counted = result[: plan.rule.results] if isinstance(result, tuple) else result
            parts = self.note(values_of(plan.operands, args, kwargs), (counted, values_of(plan.writes, args, kwargs)))
            if recorder.options.eager and plan.way in _MAKE_VALUES and plan.rule.role is not Role.EMPTY:
                site, when = recorder.op_context.of(frame, plan.name)
                # An alias, since a tensor that autograd made would keep its whole graph.
                operands = [o.detach() if isinstance(o, Tensor) else o for o in values_of(plan.operands, args, kwargs)]
                self._ops.append(_Op(plan, site, when, operands, [(part.detach(), part.clone()) for part in parts]))

    def note(self, operands: Any, results: Any) -> list[Tensor]:
        """Remember the memory that the graph reads and writes. Returns the plain tensors among the results."""
        for part in self._parts(operands):
            if id(storage := part.untyped_storage()) not in self._written:
                self._read[id(storage)] = storage
        parts = self._parts(results)
        for part in parts:
            storage = part.untyped_storage()
            self._written[id(storage)] = storage
        return parts

    def _parts(self, items: Any) -> list[Tensor]:
        tensors = {id(item): item for item in flatten(items) if isinstance(item, Tensor) and item.dtype in FORMATS}
        return [part for tensor in tensors.values() for part in self._recorder.storages.parts(tensor)]

    def replayed(self, site: Site, when: When) -> None:
        storages = self._recorder.storages
        known = (
            value for storage in self._read.values() if storages.knows(storage) for value in storages.values_in(storage)
        )
        inputs = tuple(value for value in known if not value.finite)
        writer = ExternalWrite(
            "CUDA graph", site, when, "unseen_kernel", inputs, rerun=None if self._ops else "--eager"
        )
        for storage in list(self._written.values()):
            if not (self._ops and storages.knows(storage)):
                storages.expose_storage(storage, writer)
        for captured in self._ops:
            at = captured.site, captured.when._replace(step=when.step)
            op = self._recorder.begin(captured.plan, captured.operands, at)
            outputs = []
            for tensor, copy in captured.results:
                value = TensorValue(
                    storages.owner, FORMATS[copy.dtype], copy.shape, copy.numel(), op.basis, None, op.place
                )
                self._recorder.counter.count(value, copy)
                storages.write(tensor, value)
                outputs.append(value)
            op.outputs = outputs
            if outputs:
                self._recorder.pending.submit(op)
        self._recorder.pending.poll()


def capture_begin(recorder: Recorder, frame: FrameType, graph: Any, *args: Any, **kwargs: Any) -> Watch:
    # A capture forbids waiting for the device.
    with recorder.lock:
        recorder.pending.settle()
    with recorder.paused():
        yield
    recorder.capture = recorder.graphs[graph] = Capture(recorder)


def capture_end(recorder: Recorder, frame: FrameType, graph: Any) -> Watch:
    recorder.capture = None
    with recorder.paused():
        yield


def replay(recorder: Recorder, frame: FrameType, graph: Any) -> Watch:
    with recorder.paused():
        yield
    with recorder.lock, private.unobserved():
        site, when = recorder.op_context.of(frame)
        capture = recorder.graphs.get(graph)
        if capture is None or not recorder.options.eager:
            why = "its results were counted when read; --eager looks inside"
            recorder.session.leave_unchecked(describe("CUDA graph", site), why)
        if capture is not None:
            capture.replayed(site, when)
