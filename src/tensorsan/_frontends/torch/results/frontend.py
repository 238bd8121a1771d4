"""Installs the recording for `compare` in PyTorch, and takes it out again."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.call_sites import Places, Site
from tensorsan._frontends.torch.op_context import At, OpContext
from tensorsan._frontends.torch.plans import Plan
from tensorsan._frontends.torch.private import no_torch_function
from tensorsan._frontends.torch.results.memory import is_plain
from tensorsan._frontends.torch.results.ops import Begun, OpRecorder
from tensorsan._frontends.torch.results.outputs import Outputs
from tensorsan._frontends.torch.results.undo import Undo
from tensorsan._frontends.torch.step_limit import end_loop_after
from tensorsan._imports import when_imported
from tensorsan._render.op_names import op_name
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import EndOfRecording
from tensorsan._trace.session import Session


class Interceptor(Protocol):
    @property
    def is_active(self) -> bool: ...

    def enter(self) -> None: ...

    def leave(self) -> None: ...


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
        self._interceptor: Interceptor

    def start(self, interceptor: Interceptor) -> None:
        recording, restore, self._interceptor = self.recording, self.restore, interceptor
        if self.undo:
            self.ops.before_write = self.undo.save_values
        restore.enter_context(register_optimizer_step_pre_hook(self._before_step))
        restore.enter_context(register_optimizer_step_post_hook(self._after_step))
        if recording.steps:
            restore.callback(end_loop_after(recording.steps, EndOfRecording, self))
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

    def changed(self, arguments: Sequence[object]) -> None:
        with self.paused():
            for item in arguments:
                if type(item) is Tensor and is_plain(item) and self.ops.memories.of(item).writes:
                    self.outputs.add(item, "value", "overwritten", self.op_context.of(sys._getframe()))

    def enter_thread(self) -> None:
        self._interceptor.enter()
        self.op_context.nodes.enter_thread()

    def leave_thread(self) -> None:
        if self.is_active:
            self._interceptor.leave()

    @property
    def is_active(self) -> bool:
        return self._interceptor.is_active

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_active = self.is_active
        self.leave_thread()
        try:
            yield
        finally:
            if was_active:
                self._interceptor.enter()

    def at(self, frame: FrameType | None, op: str = "") -> At:
        at = self.op_context.of(frame, op)
        if self.traced_at and (scope := at[0].scope.innermost_module):
            return self.traced_at.get(id(scope.module()), at[0]), at[1]
        return at

    def begin(self, plan: Plan, args: Any, kwargs: Any, at: At, frame: FrameType | None) -> Begun | None:
        if plan.rule.name == "_local_scalar_dense" and isinstance(args[0], Tensor) and args[0].dtype is not torch.bool:
            with self.session.record_tracer_errors("a number that was read"):
                self.outputs.read(args[0], "read", frame)
        if self.undo and isinstance(generator := kwargs.get("generator"), torch.Generator):
            self.undo.save_generator(generator)
        return self.ops.begin(plan, args, kwargs, at)

    def lose_shadows(self, name: str, at: At) -> None:
        if self.recording.shadow and not self.recording.close:
            where = f" at {at[0].line.file}:{at[0].line.line}" if at[0].line else ""
            self.writer.leave_unchecked(
                f"what led to {op_name(name)}{where}", "a shadow cannot follow values through it"
            )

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
