"""One trace of a PyTorch program, from start to report."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tensorsan._analyses.blame.findings import Program, finding_of
from tensorsan._checks import on_failure
from tensorsan._frontends.torch import compiled_code, graphs, host_reads, private, training, workers
from tensorsan._frontends.torch.counter import Counter
from tensorsan._frontends.torch.dispatch import TracingMode, current_tracer
from tensorsan._frontends.torch.leaves import results_in
from tensorsan._frontends.torch.patches import Patch, Patches, Watch
from tensorsan._frontends.torch.recorder import Recorder
from tensorsan._frontends.torch.saved_files import SavedFile, saved_file
from tensorsan._frontends.torch.storages import FIRST_USE
from tensorsan._imports import when_imported
from tensorsan._report import Finding, Report
from tensorsan._trace.options import TraceOptions

Curve = Iterable[tuple[int, float]]

_open: weakref.WeakSet[Tracer] = weakref.WeakSet()


class Tracer:
    """Watches the thread that starts it, and the threads and forks that come of that one."""

    def __init__(self, options: TraceOptions, on_finding: Callable[[Report], None] | None = None) -> None:
        self.options = options
        self.mode = TracingMode(self)
        self.traced = False
        self.watching = False
        self.stopped = False
        self.express = False
        """Whether ops may go through `express`."""
        self._on_finding = on_finding
        self._outer: Tracer | None = None
        self._thread: int | None = None
        self._undo = contextlib.ExitStack()
        self.recorder = Recorder(options, Counter(), self.deliver)
        self.training = training.Training(self.recorder)
        self.graphs = graphs.Graphs()
        self.undelivered = self.recorder.judge.harms
        self._findings: list[Finding] = []
        self._saved_files: list[SavedFile] = []
        self._numbered: bool | None = None
        """Whether there are optimizer steps to number, if a guard has said so."""

    @property
    def steps(self) -> int:
        return self.training.steps

    @property
    def ran_model(self) -> bool:
        return bool(self.training.backward_passes or self.recorder.op_context.places.saw_module)

    def start(self) -> None:
        _PATCHES.acquire()
        self._undo.callback(_PATCHES.release)
        _open.add(self)
        if self.options.from_step <= 0:
            self._watch()

    def stop(self, *, failed: bool = False) -> Report:
        """`failed` says that the traced code ended with an error."""
        if not self.stopped:
            self.stopped, self.express = True, False
            if self.watching:
                private.swap_mode(self.mode, self._outer.mode if self._outer else None)
                with (
                    self.recorder.record_tracer_errors("the last ops"),
                    self.recorder.lock,
                    private.no_torch_function(),
                ):
                    self._close(failed)
            _open.discard(self)
            self._undo.close()
            self._write_findings()
        return self.report()

    def report(self) -> Report:
        with self.recorder.lock:
            report = self.recorder.judge.ledger.report(self._findings)
            warnings = (*(note for file in self._saved_files for note in file.notes()), *report.warnings)
            return dataclasses.replace(
                report, warnings=warnings, magnitudes=self.training.magnitudes.peaks.magnitudes()
            )

    def settled_report(self) -> Report:
        """The report, once the devices have caught up."""
        if self.records():
            with self.recorder.lock:
                self.recorder.tape.settle()
            self._write_findings()
        return self.report()

    def findings_if_failed(self) -> tuple[Finding, ...]:
        """What the program caught last with a test of its own. Only its exit status tells what came of that."""
        with (
            self.recorder.record_tracer_errors("the program's last tests"),
            self.recorder.lock,
            private.no_torch_function(),
        ):
            return tuple(finding_of(harm, self._program()) for harm in self.recorder.judge.tests.last())
        return ()

    def records(self) -> bool:
        return not self.stopped and self.graphs.capture is None

    def may_express(self) -> bool:
        return bool(self.recorder.devices) and not self.options.sync and self.records()

    def in_own_thread(self) -> bool:
        """Whether an error raised here reaches the code that started the trace."""
        return threading.get_ident() == self._thread or private.running_node() is not None

    def deliver(self) -> None:
        """Hand new findings to whoever asked, who may raise."""
        if not (self.undelivered and self._write_findings()):
            return
        with self.recorder.record_tracer_errors("the file that was being saved"):
            self._saved_files.append(saved_file(self._findings[-1], sys._getframe()))
        if self._on_finding:
            with self.paused():
                self._on_finding(self.report())

    def count_step(self) -> None:
        self.training.count_step()
        if not self.watching and self.steps >= self.options.from_step:
            self._watch()
            for thread in threading.enumerate():
                if thread is not threading.current_thread() and not thread.daemon:
                    why = "it was already running when tracing began"
                    self.recorder.judge.ledger.leave_unchecked(f"thread {thread.name}", why)

    def judge_result(self, result: object, frame: FrameType) -> None:
        """The traced call has returned this."""
        tensors = [leaf for _, leaf in results_in(result) if isinstance(leaf, Tensor)]
        with self.recorder.lock, private.no_torch_function():
            at = self.recorder.op_context.of(frame)
            for value in host_reads.fresh_values(self.recorder, tensors, at):
                self.recorder.judge.read(value, "in the result", *at)

    def resume(self, step: int | None, losses: Curve, weights: Curve) -> None:
        """What follows is one step of a run that a guard has watched so far. It may be an optimizer's closure."""
        recorder = self.recorder
        self._numbered = step is not None
        self.training.steps, self.training.is_replay = step or 0, True
        recorder.op_context.set_step(step or 0)
        recorder.op_context.threads.own.has_closure = True
        for history, curve in ((recorder.judge.ledger.losses, losses), (recorder.judge.ledger.weights, weights)):
            for point in curve:
                history.add(*point)

    def judge_guarded(self, tensor: Tensor, kind: str, where: str, frame: FrameType) -> None:
        """A guard has found this gradient, weight, buffer or result not finite."""
        recorder, judge = self.recorder, self.recorder.judge
        with recorder.lock, private.no_torch_function():
            at = recorder.op_context.of(frame)
            for value in host_reads.fresh_values(recorder, [tensor], at):
                if kind == "result":
                    judge.read(value, where, *at)
                elif kind == "buffer":
                    judge.state(value, kind, where, *at)
                else:
                    # No scaler will skip this step, and only a collapse convicts an overflow of scaled gradients.
                    is_scaled = any(taint.birth.scaled for taint in value.taints[:1])
                    judge.require_finite(value, "collapse" if is_scaled else kind, where, *at)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        active = self.mode in private.modes()
        if active:
            private.swap_mode(self.mode, None)
        try:
            yield
        finally:
            if active and not self.stopped:
                private.swap_mode(None, self.mode)

    def _watch(self) -> None:
        self.watching, self._thread = True, threading.get_ident()
        self._outer = current_tracer()
        private.swap_mode(self._outer.mode if self._outer else None, self.mode)
        self.recorder.op_context.enter_thread()
        if self.options.eager:
            self._undo.callback(when_imported(private.COMPILER, self._stop_compiling))

    def _stop_compiling(self, _: object) -> None:
        self._undo.push(torch.compiler.set_stance("force_eager"))

    def _close(self, failed: bool) -> None:
        recorder = self.recorder
        recorder.tape.settle()
        recorder.judge.release_absorbed(all=True)
        self.training.check_leftovers(recorder.op_context.of(sys._getframe()))
        has_optimizer = bool(recorder.judge.tests.open) and self._program().has_optimizer
        recorder.judge.close(self.steps, failed=failed, has_optimizer=has_optimizer)

    def _write_findings(self) -> bool:
        with self.recorder.lock, private.no_torch_function():
            harms = self.undelivered[: None if self.options.keep_going else 1 - len(self._findings)]
            self.undelivered.clear()
            known = len(self._findings)
            for harm in harms:
                with self.recorder.record_tracer_errors(f"the origin of {harm.what}"):
                    self._findings.append(self._mind_late_start(finding_of(harm, self._program())))
            return len(self._findings) > known

    def _program(self) -> Program:
        program = self.training.program()
        return program if self._numbered is None else dataclasses.replace(program, has_optimizer=self._numbered)

    def _mind_late_start(self, finding: Finding) -> Finding:
        if self.options.from_step <= 0 or finding.origin.op != FIRST_USE:
            return finding
        fix = f"It was there when tracing began at step {self.options.from_step}. Run again with a smaller --from-step."
        return dataclasses.replace(finding, fix=fix)

    def _go_on_in_fork(self) -> None:
        """A child keeps what is known of the tensors that it inherits, and starts its own report."""
        self.recorder.forked()
        self._findings, self._saved_files = [], []
        self.traced = self.express = False


def _counting_tracer() -> Tracer | None:
    """Also one that is waiting for its first step."""
    return current_tracer() or next((tracer for tracer in _open if not tracer.watching), None)


def _unwatched(tracer: Tracer, frame: FrameType, *args: Any, **kwargs: Any) -> Watch:
    with tracer.paused():
        yield


def _subclass_made(tracer: Tracer, frame: FrameType, cls: type, *args: Any, **kwargs: Any) -> Watch:
    """Under any mode the constructor of a subclass finds its tensor already taken by Python."""
    with contextlib.nullcontext() if cls is Tensor else tracer.paused():
        yield


def _after_fork() -> None:
    for tracer in _open:
        tracer._go_on_in_fork()


# With PYTORCH_JIT=0 these classes are empty.
_SCRIPT_SAVES = [
    f"{kind}.{method}"
    for kind in ("ScriptModule", "RecursiveScriptModule")
    for method in ("save", "save_to_buffer")
    if hasattr(getattr(torch.jit, kind), method)
]
_PATCHES = Patches(
    [
        *(
            Patch(*target, watcher, current_tracer)
            for target, watcher in (
                (("torch", "Tensor.__repr__"), host_reads.printed),
                (("torch", "Tensor.tolist"), host_reads.listed),
                (("torch", "Tensor.__float__"), host_reads.made_an_element),
                (("torch", "Tensor.__complex__"), host_reads.made_an_element),
                (("torch", "Tensor.numpy"), host_reads.shared_with("NumPy")),
                (("torch", "Tensor.__dlpack__"), host_reads.shared_with("DLPack")),
                (("torch", "Tensor.__cuda_array_interface__"), host_reads.shared_with("the CUDA array interface")),
                (("torch", "Tensor.__reduce_ex__"), host_reads.pickled),
                (("safetensors.torch", "serialize"), host_reads.serialized),
                (("safetensors.torch", "serialize_file"), host_reads.serialized),
                *((("torch.jit", path), host_reads.script_saved) for path in _SCRIPT_SAVES),
                (("torch.export", "save"), host_reads.program_saved),
                (("torch", "Tensor.__new__"), _subclass_made),
                (("torch.jit", "trace"), _unwatched),
                (("torch.jit", "trace_module"), _unwatched),
                (private.BACKWARD, training.backward),
                (private.COMPILED_GRAPH, compiled_code.compiled_graph),
                (("triton.runtime.jit", "JITFunction.run"), compiled_code.triton_kernel),
                (("torch.cuda", "CUDAGraph.capture_begin"), graphs.capture_begin),
                (("torch.cuda", "CUDAGraph.capture_end"), graphs.capture_end),
                (("torch.cuda", "CUDAGraph.replay"), graphs.replay),
                ((threading.__name__, "Thread.start"), workers.thread_started),
                (("concurrent.futures.thread", "ThreadPoolExecutor.submit"), workers.job_submitted),
            )
        ),
        Patch("torch.optim", "Optimizer.__init__", training.optimizer_made, _counting_tracer),
        Patch("torch.optim.lr_scheduler", "LRScheduler.__init__", training.schedule_made, _counting_tracer),
        Patch("torch.amp", "GradScaler.scale", training.loss_scaled, _counting_tracer),
        Patch("torch.amp", "GradScaler.step", training.scaler_step, _counting_tracer),
    ],
    lambda: training.hook_optimizers(_counting_tracer),
    workers.send_origins,
    lambda: on_failure(host_reads.check_failed),
)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
