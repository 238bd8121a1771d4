"""CUDA graphs. Nothing is added to one; what it writes is counted when it is next read.

Under `--eager` a graph also keeps a copy of each op's results, and those are counted after every replay.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from tensorsan._origin.ops import Role
from tensorsan._origin.tape import Value, When, Writer
from tensorsan._pytorch import private
from tensorsan._pytorch.counter import FORMATS
from tensorsan._pytorch.opaque import describe
from tensorsan._pytorch.places import Site
from tensorsan._pytorch.plans import Plan, Way
from tensorsan._pytorch.recorder import Recorder, flatten, values_of

if TYPE_CHECKING:
    from tensorsan._pytorch.patches import Watch
    from tensorsan._pytorch.tracer import Tracer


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
        self._ops: list[_Op] = []

    def run(self, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> Any:
        recorder = self._recorder
        result = plan.caller(plan.call, args, kwargs) if plan.caller else plan.call(*args, **kwargs)
        with recorder.owning_up(plan.name):
            counted = result[: plan.rule.results] if isinstance(result, tuple) else result
            tensors = {id(t): t for t in (*flatten(counted), *values_of(plan.writes, args, kwargs))}.values()
            floats = [t for t in tensors if isinstance(t, Tensor) and t.dtype in FORMATS]
            parts = [part for tensor in floats for part in recorder.storages.parts(tensor)]
            self.note_writes(parts)
            if recorder.options.eager and plan.way in (Way.RECORD, Way.LANES) and plan.rule.role is not Role.EMPTY:
                site, when = recorder.whereabouts.of(frame, plan.name)
                # An alias, since a tensor that autograd made would keep its whole graph.
                operands = [o.detach() if isinstance(o, Tensor) else o for o in values_of(plan.operands, args, kwargs)]
                self._ops.append(_Op(plan, site, when, operands, [(part.detach(), part.clone()) for part in parts]))
        return result

    def note_writes(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            self._written[id(storage)] = storage

    def replayed(self, site: Site, when: When) -> None:
        storages = self._recorder.storages
        writer = Writer("CUDA graph", site, when, "unseen_kernel", rerun=None if self._ops else "--eager")
        for storage in list(self._written.values()):
            if not (self._ops and storages.knows(storage)):
                storages.expose_storage(storage, writer)
        for op in self._ops:
            event = self._recorder.begin(op.plan, op.operands, (op.site, op.when._replace(step=when.step)))
            outputs = []
            for tensor, copy in op.results:
                value = Value(storages.owner, FORMATS[copy.dtype], copy.shape, copy.numel(), event.basis)
                self._recorder.counter.count(value, copy)
                storages.write(tensor, value)
                outputs.append(value)
            event.outputs = outputs
            if outputs:
                self._recorder.tape.submit(event)
        self._recorder.tape.poll()


class Graphs:
    def __init__(self) -> None:
        self.capture: Capture | None = None
        self.captured: weakref.WeakKeyDictionary[Any, Capture] = weakref.WeakKeyDictionary()


def capture_begin(tracer: Tracer, frame: FrameType, graph: Any, *args: Any, **kwargs: Any) -> Watch:
    # A capture forbids waiting for the device.
    with tracer.recorder.lock:
        tracer.recorder.tape.settle()
    with tracer.paused():
        yield
    tracer.express = False
    tracer.graphs.capture = tracer.graphs.captured[graph] = Capture(tracer.recorder)


def capture_end(tracer: Tracer, frame: FrameType, graph: Any) -> Watch:
    tracer.graphs.capture = None
    with tracer.paused():
        yield


def replay(tracer: Tracer, frame: FrameType, graph: Any) -> Watch:
    recorder = tracer.recorder
    with tracer.paused():
        yield
    with recorder.lock, private.unobserved():
        site, when = recorder.whereabouts.of(frame)
        capture = tracer.graphs.captured.get(graph)
        if capture is None or not recorder.options.eager:
            why = "its results were counted when read; --eager looks inside"
            recorder.judge.ledger.leave_unchecked(describe("CUDA graph", site), why)
        if capture is not None:
            capture.replayed(site, when)
