"""Installs the recording for `compare` in PyTorch, and takes it out again."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.call_sites import Places, Site
from tensorsan._frontends.torch.dispatch import with_tensor_constants
from tensorsan._frontends.torch.op_context import At, OpContext
from tensorsan._frontends.torch.plans import PLANS, Plan, Way, plan_for
from tensorsan._frontends.torch.private import modes_beneath, no_torch_function
from tensorsan._frontends.torch.results import wide_ops
from tensorsan._frontends.torch.results.dataflow import plain_arguments
from tensorsan._frontends.torch.results.memory import is_plain, parts_of
from tensorsan._frontends.torch.results.ops import OpRecorder
from tensorsan._frontends.torch.results.outputs import Outputs
from tensorsan._frontends.torch.results.shadows import DoesNotFitError
from tensorsan._frontends.torch.results.undo import Undo
from tensorsan._imports import when_imported
from tensorsan._trace.frames import hide_own_frames
from tensorsan._trace.ops import Role
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import EndOfRecording
from tensorsan._trace.session import Session
from tensorsan._views.pytrees import flatten

_PASS, _UNFOLD, _ADOPT, _HIGHER_ORDER = Way.PASS, Way.UNFOLD, Way.ADOPT, Way.HIGHER_ORDER


class RecordingMode(private.Mode):  # type: ignore[no-untyped-call]
    def __init__(self, frontend: TorchResults) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.frontend = frontend

    @private.uncompiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frontend = self.frontend
        plan = PLANS.get(id(func)) or plan_for(func)
        try:
            with no_torch_function():
                if frontend.stopped or modes_beneath():
                    return plan.call(*args, **kwargs)
                if types and plan.way is not _PASS:
                    frontend.subclass_runs_op((args, kwargs))
                    # A subclass, such as a quantized weight, now runs its ops on the plain tensors inside.
                    return NotImplemented
                way = plan.way
                if way is _UNFOLD and all(map(private.unfolds_for, flatten((args, kwargs)))):
                    return private.unfold(plan.func, self, args, kwargs)
                if way is _PASS or way is _ADOPT:
                    return frontend.view(plan, with_tensor_constants(plan, args), kwargs, sys._getframe().f_back)
                return frontend.op(plan, args, kwargs, sys._getframe().f_back)
        except BaseException as error:
            hide_own_frames(error)
            raise


class TorchResults:
    """With `undo`, what the run did to older tensors and optimizers is taken back at its end."""

    def __init__(self, writer: ResultWriter, *, undo: bool = False) -> None:
        self.writer, self.recording = writer, writer.recording
        self.session = Session()
        """Only for its account of the recorder's own faults."""
        self.op_context = OpContext(Places())
        self.ops = OpRecorder(writer, self.session.give_up)
        self.outputs = Outputs(self.ops, self.op_context)
        self.undo = Undo(self.ops.memories) if undo else None
        self.stopped = False
        self.traced_at: dict[int, Site] = {}
        """Where each module of `torch.jit.trace` was traced, by its id. Its ops have no lines of their own."""
        self.restore = contextlib.ExitStack()
        self._mode = RecordingMode(self)
        self._steps_open = threading.local()

    def start(self) -> None:
        recording, restore = self.recording, self.restore
        if self.undo:
            self.ops.before_write = self.undo.save_values
        restore.enter_context(register_optimizer_step_pre_hook(self._before_step))
        restore.enter_context(register_optimizer_step_post_hook(self._after_step))
        if recording.eager or recording.shadow:
            restore.callback(when_imported(private.COMPILER, self._stop_compiling))
        if recording.shadow:
            # These fuse ops into kernels that take no wider format, or that run out of sight.
            restore.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
            restore.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        self.enter_thread()

    def stop(self) -> None:
        self.stopped = True
        self.leave_thread()
        with self.session.record_tracer_errors("the last gradients"), no_torch_function():
            self.outputs.finish(self.op_context.of(None))
        self.restore.close()
        self.ops.memories.clear()
        self.writer.tape.gaps += self.session.report().unchecked
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.writer.tape.rank = torch.distributed.get_rank()
        if self.undo:
            self.undo.close()

    def returned(self, leaves: Sequence[tuple[str, object]]) -> list[tuple[str, object]]:
        with self.paused():
            for path, leaf in leaves:
                if isinstance(leaf, Tensor):
                    self.outputs.add(leaf, "value", f"returned{path}", self.op_context.of(sys._getframe()))
        return [(path, leaf) for path, leaf in leaves if not isinstance(leaf, Tensor)]

    def enter_thread(self) -> None:
        private.swap_mode(None, self._mode)
        self.op_context.nodes.enter_thread()

    def leave_thread(self) -> None:
        if self.is_active:
            private.swap_mode(self._mode, None)

    @property
    def is_active(self) -> bool:
        return self._mode in private.modes()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_active = self.is_active
        self.leave_thread()
        try:
            yield
        finally:
            if was_active:
                private.swap_mode(None, self._mode)

    def at(self, frame: FrameType | None, op: str = "") -> At:
        at = self.op_context.of(frame, op)
        if self.traced_at and (scope := at[0].scope.innermost_module):
            return self.traced_at.get(id(scope.module()), at[0]), at[1]
        return at

    def op(self, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> Any:
        if plan.way is _HIGHER_ORDER:
            return self.unseen(plan.name, (args, kwargs), frame, lambda: plan.call(*args, **kwargs))
        if plan.rule.role is Role.READ:
            args = with_tensor_constants(plan, args)
            if plan.rule.name == "_local_scalar_dense" and args[0].dtype is not torch.bool:
                with self.session.record_tracer_errors("a number that was read"):
                    self.outputs.read(args[0], "read", frame)
        try:
            return self.ops.run(plan, args, kwargs, self.at(frame, plan.name))
        except (DoesNotFitError, torch.OutOfMemoryError) as error:
            if not self.recording.shadow:
                raise
            reason = str(error) if isinstance(error, DoesNotFitError) else "the GPU's memory is full"
            self.writer.tape.failure = f"the {self.recording.shadow} shadow does not fit in memory: {reason}"
        self.stopped = True
        raise EndOfRecording

    def view(self, plan: Plan, args: Any, kwargs: Any, frame: FrameType | None) -> Any:
        result = wide_ops.call(plan, args, kwargs)
        dataflow = self.ops.dataflow
        if plan.way is _PASS and self.writer.records_results and args and is_plain(source := args[0]):
            if self.recording.close or dataflow.is_input(source):
                with self.session.record_tracer_errors(plan.name):
                    views = result if isinstance(result, list | tuple) else [result]
                    dataflow.viewed(source, views, plan.name, self.at(frame), plain_arguments(args, kwargs))
        elif plan.name == "aten.lift_fresh" and self.writer.records_results and is_plain(result):
            with self.session.record_tracer_errors(plan.name):
                dataflow.read(result, self.at(frame))
        return result

    def unseen(self, name: str, given: Any, frame: FrameType | None, run: Callable[[], Any]) -> Any:
        """Code whose ops do not show. Its results go on the tape as made from all its operands."""
        at, operands = self.at(frame, name), parts_of(flatten(given))
        parents = tuple(self.ops.dataflow.read(each, at) for each in operands) if self.writer.records_results else ()
        result = run()
        with self.session.record_tracer_errors(name):
            self.ops.wrote_unseen(parts_of(flatten([result])), name, at, parents)
            self.lose_shadows(name, at)
        return result

    def lose_shadows(self, name: str, at: At) -> None:
        if self.recording.shadow and not self.recording.close:
            where = f" at {at[0].line.file}:{at[0].line.line}" if at[0].line else ""
            self.writer.leave_unchecked(f"what led to {name}{where}", "a shadow cannot follow values through it")

    def subclass_runs_op(self, given: Any) -> None:
        if self.recording.shadow:
            for item in flatten(given):
                if isinstance(item, Tensor) and private.dispatches_on_own_data(item):
                    why = "it runs its ops out of sight, where a shadow cannot follow"
                    self.writer.leave_unchecked(f"the tensor subclass {type(item).__name__}", why)

    def _stop_compiling(self, _: object) -> None:
        self.restore.push(torch.compiler.set_stance("force_eager"))

    @private.uncompiled
    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or not self.is_active:
            return
        at = self.at(sys._getframe(1))
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        self.op_context.set_closure(has_closure)
        with self.paused(), self.session.record_tracer_errors("an optimizer step"), no_torch_function():
            if self.undo:
                self.undo.save_optimizer(optimizer)
            if at[0].optimizer_steps <= 1:
                self.outputs.before_step(optimizer, at, with_gradients=not has_closure)

    @private.uncompiled
    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or not self.is_active:
            return
        at = self.at(sys._getframe(1))
        if at[0].optimizer_steps > 1:
            return
        with self.paused(), self.session.record_tracer_errors("an optimizer step"), no_torch_function():
            self.outputs.after_step(optimizer, at, with_gradients=any(map(callable, (*args[1:], *kwargs.values()))))
        self.op_context.set_step(self.op_context.step + 1)
        if self.op_context.step == self.recording.steps:
            raise EndOfRecording
