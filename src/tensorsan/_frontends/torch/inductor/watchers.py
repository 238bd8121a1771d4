"""Watches the calls of compiled graphs for one trace, also those that `reduce-overhead` turns into CUDA graphs."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tensorsan._frontends.torch.compiled_code import describe
from tensorsan._frontends.torch.counter import Counter
from tensorsan._frontends.torch.inductor import operands, private
from tensorsan._frontends.torch.inductor.calls import NAME, CompiledCall
from tensorsan._frontends.torch.inductor.compiled_graph import CompiledGraph
from tensorsan._frontends.torch.inductor.explanation import Explanation, Means
from tensorsan._frontends.torch.inductor.wrapper import running
from tensorsan._frontends.torch.patches import Watch
from tensorsan._frontends.torch.tensor_values import PendingOp
from tensorsan._frontends.torch.training import Training
from tensorsan._invocation import option
from tensorsan._trace.ops import OPAQUE
from tensorsan._trace.values import UNCOUNTED

GPU_BYTES = 32 << 20
"""For the copies of the inputs of all calls that a GPU has not finished. One call may take half."""
CPU_BYTES = 1 << 30
"""For the copies of the inputs that one call overwrites."""
_REPLAY_GROWTH = 8
"""An eager replay needs room for several times a graph's inputs."""


class _PendingCall(PendingOp):
    """Stands in the queue for all the ops of one call."""

    is_many = True

    def __init__(self, call: CompiledCall, judge: Callable[[], None]) -> None:
        super().__init__(NAME, OPAQUE, call.site, call.when, (), call.counted)
        self._judge = judge

    def unfold(self) -> None:
        self._judge()


class CompiledCode:
    def __init__(self, training: Training) -> None:
        self.training, self.recorder, self.session = training, training.recorder, training.session
        self._graphs: dict[int, CompiledGraph] = {}
        self._room = GPU_BYTES
        self._replay_counter = Counter()

    def close(self) -> None:
        for graph in list(self._graphs.values()):
            for wrapper in graph.wrappers:
                wrapper.set_installed(False)
        self._graphs.clear()

    def call(self, frame: FrameType, compiled: Any, inputs: list[Any]) -> Watch:
        recorder = self.recorder
        with recorder.paused():
            with recorder.lock:
                graph, at = self._graph_of(compiled), recorder.op_context.of(frame, NAME)
                captured = recorder.capture is not None
                call = CompiledCall(recorder, graph, at, inputs)
                kept, waits = (None, False) if captured else self._keep(graph, inputs)
                call.can_be_replayed = kept is not None
            # The graph empties the list, to free each input early.
            mutated = [inputs[position] for position in graph.artifacts.mutated]
            del inputs
            outer, running.listener, running.code = (running.listener, running.code), call, self
            try:
                result = yield
            finally:
                running.listener, running.code = outer
                call.launch_censuses()
            if not call.was_seen or self.session.inspects_every_op:
                why = f"its results were counted, but not each op; {option('eager')} looks inside"
                self.session.leave_unchecked(describe(NAME, call.site), why)
            with recorder.lock:
                if not captured:
                    call.finish(result, mutated)
                    self._submit(call, kept, waits=waits)
                self._end_step([tensor for tensor in mutated if isinstance(tensor, Parameter)], call)

    def inputs_copied(self, frame: FrameType, node: Any, targets: Sequence[Any], sources: Sequence[Any]) -> Watch:
        """A CUDA graph reads copies of the call's inputs, in memory of its own."""
        recorder, call = self.recorder, running.listener
        with recorder.lock:
            for target, source in private.copied_inputs(node, targets, sources):
                recorder.storages.keep(target, call.value_of(source))
            recorder.graphs.adopt_inputs([each for each in targets if isinstance(each, Tensor)])
        del targets, sources
        yield

    def graph_run(self, frame: FrameType, *args: Any, **kwargs: Any) -> Watch:
        """The first run of a function is no CUDA graph yet, and launches its kernels one by one."""
        call = running.listener
        launches = len(call.launches)
        del args, kwargs
        result = yield
        if len(call.launches) == launches:
            with self.recorder.lock:
                results = [each for each in result if isinstance(each, Tensor)]
                self.recorder.graphs.adopt_outputs(results)
                call.graph_wrote(results)

    def _graph_of(self, compiled: Any) -> CompiledGraph:
        if (graph := self._graphs.get(id(compiled))) is None:
            graph = self._graphs[id(compiled)] = CompiledGraph(compiled)
            weakref.finalize(compiled, _forget, weakref.ref(self), id(compiled)).atexit = False
        for wrapper in graph.wrappers:
            if not wrapper.installed:
                wrapper.set_installed(True)
        return graph

    def _keep(self, graph: CompiledGraph, inputs: list[Any]) -> tuple[operands.Operands | None, bool]:
        """The inputs for a replay, and whether the call will be judged as soon as it returns."""
        recorder = self.recorder
        if recorder.pending.sync:
            return operands.held(inputs, graph.overwritten, math.inf), True
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        late = next((each for each in tensors if not each.is_cpu or recorder.counter.devices.get(-1)), None)
        if late is None:
            return operands.held(inputs, graph.overwritten, CPU_BYTES), True
        wanted, graph.wait_next_time = graph.wait_next_time, False
        if wanted and _free_bytes(late) > _REPLAY_GROWTH * sum(each.nbytes for each in tensors):
            return operands.held(inputs, graph.overwritten, math.inf), True
        if self._room < GPU_BYTES // 2:
            recorder.pending.settle(wait=False)
        room = min(self._room, GPU_BYTES // 2)
        return operands.copied(inputs, graph.overwritten, room, backward=graph.artifacts.backward), False

    def _submit(self, call: CompiledCall, kept: operands.Operands | None, *, waits: bool) -> None:
        pending = self.recorder.pending
        self._room -= (taken := kept.copied_bytes if kept and not waits else 0)
        pending.submit(_PendingCall(call, functools.partial(self._judge, call, kept, taken, waits)))
        if waits and (pending.sync or call.is_suspect):
            pending.settle()
        pending.poll()

    def _judge(self, call: CompiledCall, kept: operands.Operands | None, taken: int, waited: bool) -> None:
        self._room += taken
        call.settle()
        if call.is_suspect:
            with self.session.record_tracer_errors(describe(NAME, call.site)):
                Explanation(call, Means(kept, waited, self._replay_counter, not self.training.scaling)).emit()
        for result in call.results:
            if not result.value.counted:
                result.value.settle(UNCOUNTED)

    def _end_step(self, weights: list[Tensor], call: CompiledCall) -> None:
        """A compiled optimizer shows only by the weights that it writes."""
        if weights and self.recorder.capture is not None:
            self.recorder.capture.stepped(None, weights, (call.site, call.when))
        elif weights and self.training.end_compiled_step(weights, (call.site, call.when)):
            self.training.count_step()


def running_code() -> CompiledCode | None:
    """The one whose compiled graph this thread is running. No interceptor is active there."""
    return running.code  # type: ignore[no-any-return]


def _forget(reference: weakref.ref[CompiledCode], key: int) -> None:
    if code := reference():
        code._graphs.pop(key, None)


def _free_bytes(tensor: Tensor) -> float:
    if not tensor.is_cuda:
        return CPU_BYTES
    unused = torch.cuda.memory_reserved(tensor.device) - torch.cuda.memory_allocated(tensor.device)
    return torch.cuda.mem_get_info(tensor.device)[0] + unused
