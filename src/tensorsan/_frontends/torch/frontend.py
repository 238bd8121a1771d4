"""Installs the PyTorch frontend in a session, and takes it out again."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from tensorsan._checks import on_failure
from tensorsan._frontends.torch import compiled_code, graphs, host_reads, other_threads, private, training, workers
from tensorsan._frontends.torch.counter import Counter
from tensorsan._frontends.torch.dispatch import TracingMode
from tensorsan._frontends.torch.hook import NativeHook
from tensorsan._frontends.torch.hook_build import native_hook
from tensorsan._frontends.torch.inductor import private as inductor
from tensorsan._frontends.torch.inductor.notes import note_while_compiling
from tensorsan._frontends.torch.inductor.watchers import CompiledCode, running_code
from tensorsan._frontends.torch.leaves import results_in
from tensorsan._frontends.torch.patches import Patch, Patches, Watch, pauses, unwatched
from tensorsan._frontends.torch.recorder import Recorder, current_recorder, watching
from tensorsan._frontends.torch.step_limit import end_loop_after
from tensorsan._frontends.torch.storage_records import InnerRecords
from tensorsan._frontends.torch.storages import NO_DATA
from tensorsan._frontends.torch.threads import watch_threads
from tensorsan._frontends.torch.ways_out import watch_ways_out
from tensorsan._imports import when_imported
from tensorsan._trace.options import TraceOptions
from tensorsan._trace.records import UseKind
from tensorsan._trace.session import Session
from tensorsan._trace.values import Value

_GUARDS_USES = {"result": UseKind.READ, "buffer": UseKind.STATE}

_open: dict[Recorder, TorchFrontend] = {}


class TorchFrontend:
    """Watches the thread that starts it, and the threads and forks that come of that one."""

    def __init__(self, session: Session, options: TraceOptions) -> None:
        self.session = session
        self.recorder = Recorder(session, options, Counter())
        # These look at every op from Python, and the last two also act before it runs.
        in_python = session.inspects_every_op or options.sync or options.poison
        self.hook = None if in_python else native_hook().module
        """The native hook's module, if that serves."""
        self.recorder.interceptor = TracingMode(self.recorder)
        self.training = training.Training(self.recorder, self._stepped)
        self._outer: Recorder | None = None
        self._undo = contextlib.ExitStack()
        self.compiled_code = self._undo.enter_context(contextlib.closing(CompiledCode(self.training)))

    @property
    def ran_model(self) -> bool:
        return bool(self.training.backward_passes or self.recorder.op_context.places.saw_module)

    def start(self) -> None:
        _PATCHES.acquire()
        self._undo.callback(_PATCHES.release)
        _open[self.recorder] = self
        if self.recorder.options.from_step <= 0:
            self._watch()

    def stop(self, at_last: Callable[[], None] = lambda: None) -> None:
        """Emits the last ops, and what the program has left in its tensors. `at_last` may still ask about those."""
        recorder = self.recorder
        recorder.stopped = True
        if recorder.watching:
            watching.remove(recorder)
            recorder.interceptor.leave()
            if self._outer and not self._outer.stopped:
                self._outer.interceptor.enter()
            with self.session.record_tracer_errors("the last ops"), recorder.lock, private.no_torch_function():
                recorder.pending.settle()
                site, when = recorder.op_context.of(sys._getframe())
                # Under pytest, or at exit, no line of the program's ends the trace.
                self.training.finish((site if site.by_user else recorder.op_context.of(None)[0], when))
            with self.session.record_tracer_errors("the end of the run"), recorder.lock, private.no_torch_function():
                at_last()
        recorder.interceptor.close()
        _open.pop(recorder, None)
        self._undo.close()

    def end_after(self, steps: int) -> None:
        """End the program in good order once it has taken this many training steps."""

        def stepped(*_: object) -> None:
            if self.training.steps >= steps:
                raise SystemExit

        self._undo.enter_context(register_optimizer_step_post_hook(stepped))
        self._undo.callback(end_loop_after(steps, SystemExit, self.recorder))

    def settle(self) -> None:
        """Wait until the devices have caught up."""
        if self.recorder.records():
            with self.recorder.lock:
                self.recorder.pending.settle()
                self.recorder.storages.records.drop_dead()

    def in_own_thread(self) -> bool:
        """Whether an error raised here reaches the code that started the trace."""
        return threading.get_ident() == self.recorder.thread or private.running_node() is not None

    def value_of(self, tensor: Tensor) -> Value:
        """What a tensor holds now. Ops that read it have this value as their input."""
        recorder = self.recorder
        with recorder.lock, private.no_torch_function():
            values = host_reads.fresh_values(recorder, [tensor], recorder.op_context.of(sys._getframe(1)))
        return values[0] if values else NO_DATA

    def returned(self, result: object, frame: FrameType) -> None:
        """The traced call has returned this."""
        tensors = [leaf for _, leaf in results_in(result) if isinstance(leaf, Tensor)]
        self._use(UseKind.READ, tensors, "in the result", frame)

    def guard_found(self, tensor: Tensor, kind: str, where: str, frame: FrameType) -> None:
        """A guard has found this gradient, weight, buffer or result not finite."""
        self._use(_GUARDS_USES.get(kind, UseKind.GUARDED), [tensor], where, frame, kind)

    def _use(self, kind: UseKind, tensors: list[Tensor], how: str, frame: FrameType, symptom: str = "read") -> None:
        recorder = self.recorder
        with recorder.lock, private.no_torch_function():
            at = recorder.op_context.of(frame)
            recorder.pending.use(kind, host_reads.fresh_values(recorder, tensors, at), how, at, symptom)

    def _stepped(self) -> None:
        if not self.recorder.watching and self.training.steps >= self.recorder.options.from_step:
            self._watch()

    def _watch(self) -> None:
        recorder = self.recorder
        recorder.watching, recorder.thread = True, threading.get_ident()
        self._outer = current_recorder()
        if self._outer:
            # Only Python can tell the outer traces which storages this one writes.
            recorder.storages.records = InnerRecords([each.storages.records for each in watching])
        elif self.hook:
            recorder.interceptor = NativeHook(recorder, self.hook)
        if self.hook:
            self._undo.callback(other_threads.list_when_they_compute(self.session, self.hook))
        elif not self.session.inspects_every_op:
            self._undo.callback(other_threads.list_if_they_run(self.session))
        if self._outer:
            self._outer.interceptor.leave()
        watching.append(recorder)
        recorder.interceptor.enter()
        recorder.op_context.nodes.enter_thread()
        if recorder.options.eager:
            self._undo.callback(when_imported(private.COMPILER, self._stop_compiling))

    def _stop_compiling(self, _: object) -> None:
        self._undo.push(torch.compiler.set_stance("force_eager"))


def _watched_training() -> training.Training | None:
    recorder = current_recorder()
    return _open[recorder].training if recorder else None


def _graphs_training() -> training.Training | None:
    """Compiled code captures and replays CUDA graphs of its own, where no interceptor is active."""
    return code.training if (code := running_code()) else _watched_training()


def _watched_compiled_code() -> CompiledCode | None:
    recorder = current_recorder()
    return _open[recorder].compiled_code if recorder else None


def _counted_training() -> training.Training | None:
    """Also that of a trace which is waiting for its first step."""
    return _watched_training() or next((each.training for each in _open.values() if not each.recorder.watching), None)


def _flushed(recorder: Recorder, frame: FrameType, *args: Any, **kwargs: Any) -> Watch:
    recorder.pending.backlog.flush()
    yield


def _after_fork() -> None:
    for recorder in _open:
        recorder.forked()


# The hook holds small results until it counts them together. That must happen before memory is measured or freed, and
# before another stream may write to them.
_NEED_A_FLUSH = (
    ("torch.cuda.memory", "memory_stats_as_nested_dict"),
    ("torch", "UntypedStorage.resize_"),
    ("torch.cuda", "Event.record"),
)
_PATCHES = Patches(
    [
        *watch_ways_out(host_reads.leaving, current_recorder),
        *watch_threads(workers.carried, current_recorder),
        *pauses(current_recorder),
        *(
            Patch(*target, watcher, current_recorder)
            for target, watcher in (
                (("torch", "Tensor.__float__"), host_reads.made_an_element),
                (("torch", "Tensor.__complex__"), host_reads.made_an_element),
                *((target, _flushed) for target in _NEED_A_FLUSH),
                (("torch.jit", "trace"), unwatched),
                (("torch.jit", "trace_module"), unwatched),
                (("triton.runtime.jit", "JITFunction.run"), compiled_code.triton_kernel),
            )
        ),
        Patch("torch.cuda", "CUDAGraph.capture_begin", graphs.capture_begin, _graphs_training),
        Patch("torch.cuda", "CUDAGraph.capture_end", graphs.capture_end, _graphs_training),
        Patch("torch.cuda", "CUDAGraph.replay", graphs.replay, _graphs_training),
        Patch(*private.BACKWARD, training.backward, _watched_training),
        Patch(*inductor.CALL, CompiledCode.call, _watched_compiled_code),
        Patch(*inductor.GRAPH_RUN, CompiledCode.graph_run, running_code),
        Patch(*inductor.COPY_INPUTS, CompiledCode.inputs_copied, running_code),
        Patch("torch.optim", "Optimizer.__init__", training.optimizer_made, _counted_training),
        Patch("torch.optim.lr_scheduler", "LRScheduler.__init__", training.schedule_made, _counted_training),
        Patch("torch.amp", "GradScaler.scale", training.loss_scaled, _counted_training),
        Patch("torch.amp", "GradScaler.step", training.scaler_step, _counted_training),
    ],
    lambda: training.hook_optimizers(_counted_training),
    workers.send_origins,
    note_while_compiling,
    lambda: on_failure(host_reads.check_failed),
)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
