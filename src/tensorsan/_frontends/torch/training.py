"""The course of training: backward passes, optimizer steps and loss scalers, and the state that they leave."""

from __future__ import annotations

import gc
import math
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import optimizer as optimizers

from tensorsan._analyses.blame.findings import Program
from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.call_sites import Site
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.external_inputs import own_rank
from tensorsan._frontends.torch.host_reads import fresh_values
from tensorsan._frontends.torch.magnitudes import StepPeaks
from tensorsan._frontends.torch.names import live_objects
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.private import dense_parts
from tensorsan._frontends.torch.recorder import Recorder
from tensorsan._trace.frames import hide_own_frames
from tensorsan._trace.records import ExternalWrite
from tensorsan._trace.places import Place
from tensorsan._trace.values import Value
from tensorsan._trace.places import When

if TYPE_CHECKING:
    from tensorsan._frontends.torch.patches import Watch
    from tensorsan._tracers.torch import Tracer


class Training:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.magnitudes = StepPeaks(recorder)
        self.steps = 0
        self.backward_passes = 0
        self.scaling = False
        """Whether a loss scaler has scaled a loss since its last step."""
        self.optimizer_site: Site | None = None
        self.is_replay = False
        """Whether the trace is of one step that a guard runs again."""
        self.schedule_site: Site | None = None
        self._before_step: dict[int, list[object]] = {}
        self._accidents_checked = 0
        self._passes_at_last_step = 0

    @property
    def is_training(self) -> bool:
        return bool(self.steps or self.optimizer_site or self.is_replay)

    def program(self) -> Program:
        known = self.steps or self.optimizer_site
        has_optimizer = bool(known) or next(live_objects(torch.optim.Optimizer), None) is not None
        return Program(has_optimizer, self.optimizer_site, own_rank())

    def count_step(self) -> None:
        self.steps += 1
        self._passes_at_last_step = self.backward_passes
        self._recorder.op_context.set_step(self.steps)

    def begin_step(self, optimizer: torch.optim.Optimizer, at: At) -> None:
        self._recorder.setting = self._bad_setting(optimizer, at)
        self._before_step[id(optimizer)] = [self._record(weight) for weight in _weights(optimizer)]

    def _bad_setting(self, optimizer: torch.optim.Optimizer, at: At) -> tuple[str, Place] | None:
        for group in optimizer.param_groups:
            for name, number in group.items():
                if isinstance(number, float | np.floating) and math.isnan(number):
                    schedule = self.schedule_site if name == "lr" else None
                    return "learning rate" if name == "lr" else name, schedule or at[0]
        return None

    def end_step(self, optimizer: torch.optim.Optimizer, at: At) -> None:
        recorder = self._recorder
        weights = _weights(optimizer)
        before = self._before_step.pop(id(optimizer), [])
        values: list[Value] = []
        with recorder.counter.batch():
            for index, weight in enumerate(weights):
                record = self._record(weight)
                if type(record) is Value and (index >= len(before) or record is not before[index]):
                    values.append(record)
                elif weight.grad is not None:
                    values += self._count_unseen_update(optimizer, weight, at)
        self._judge_weights(values, at, optimizer)
        self.magnitudes.add(self.steps, optimizer, weights)
        self._check_buffers(recorder.op_context.places.modules, at)

    def end_compiled_step(self, weights: list[Tensor], at: tuple[Place, When]) -> bool:
        """A compiled optimizer runs no hook, and shows only by the weights that it writes, in one graph or several.

        Returns whether this graph began a step.
        """
        with self._recorder.lock:
            values = [self._recorder.storages.read(weight, at) for weight in weights]
            self._judge_weights(values, at)
        return self._passes_at_last_step != self.backward_passes

    def _judge_weights(self, values: list[Value], at: tuple[Place, When], optimizer: object = None) -> None:
        self._recorder.tape.settle()
        for value in values:
            if value.taints:
                self._recorder.judge.state(value, "weight", "in the weights after an optimizer step", *at)
        largest = max((value.max_abs for value in values), default=0.0)
        self._recorder.judge.stepped(largest, at[1], optimizer, idle=not values)

    def check_leftovers(self, at: At) -> None:
        """At the end, look for an accident that sits in a gradient, a weight or a buffer, and was never read."""
        if not self._recorder.judge.ledger.accidents and not self._recorder.storages.saw_kernels:
            return
        self._accidents_checked = -1
        self._check_buffers(lambda: live_objects(torch.nn.Module), at)
        leaves = [t for t in live_objects(Tensor) if t.is_leaf and (t.requires_grad or type(t) is torch.nn.Parameter)]
        self._check_state(((leaf, "in a weight") for leaf in leaves), "state", at)
        gradients = ((leaf.grad, "in a gradient") for leaf in leaves if leaf.grad is not None)
        self._check_state(gradients, "gradient", at)
        for value in self._recorder.in_numpy:
            self._recorder.judge.left_unused(value, "in memory that NumPy shares", *at)
        if self._recorder.options.is_block:
            self._check_unused(at)

    def _check_unused(self, at: At) -> None:
        recorder, storages = self._recorder, self._recorder.storages

        def unused() -> list[Tensor]:
            tensors = (each for each in live_objects(Tensor) if type(each) is Tensor and each.dtype in FORMATS)
            parts = (part for each in tensors for part in dense_parts(each) or ())
            return [part for part in parts if any(v.taints and not v.used for v in storages.recorded(part))]

        # A tensor in a dead cycle is not alive, but collecting takes too long to do every time.
        if unused():
            gc.collect()
            for value in fresh_values(recorder, unused(), at):
                recorder.judge.left_unused(value, "in a tensor that outlives the trace", *at)

    def _check_buffers(self, modules: Callable[[], Iterable[torch.nn.Module]], at: At) -> None:
        accidents = self._recorder.judge.ledger.accidents
        if accidents != self._accidents_checked:
            self._accidents_checked = accidents
            buffers = (
                (buffer, f"in the buffer {name} of {type(module).__name__}")
                for module in modules()
                if private.is_built(module) and not isinstance(module, torch.fx.GraphModule)
                for name, buffer in module.named_buffers(recurse=False)
            )
            self._check_state(buffers, "buffer", at)

    def _check_state(self, tensors: Iterable[tuple[Tensor, str]], kind: str, at: At) -> None:
        recorder, storages = self._recorder, self._recorder.storages
        for tensor, where in tensors:
            parts = [] if torch.nn.parameter.is_lazy(tensor) else storages.parts(tensor)
            if any(storages.is_suspect(part) for part in parts):
                for value in fresh_values(recorder, [tensor], at):
                    recorder.judge.state(value, kind, where, *at)

    def _count_unseen_update(self, optimizer: Any, weight: Tensor, at: At) -> list[Value]:
        """The step may have run in an extension's kernel."""
        storages = self._recorder.storages
        found = []
        for part in storages.parts(weight) if weight.dtype in FORMATS else ():
            record = storages.record_of(part)
            if record is not None and (isinstance(record, Value) or not record.stale) and weight.grad is not None:
                gradient = (storages.read(weight.grad, at),)
                op = f"{type(optimizer).__name__}.step"
                storages.expose(
                    part, ExternalWrite(op, at[0], When("optimizer", at[1].step), "unseen_kernel", gradient)
                )
            found.append(storages.recount(part, at))
        return found

    def _record(self, weight: Tensor) -> object:
        plain = type(weight) is torch.nn.Parameter and weight.layout is torch.strided
        return self._recorder.storages.record_of(weight) if plain else None


def backward(tracer: Tracer, frame: FrameType, roots: Any, *args: Any, **kwargs: Any) -> Watch:
    recorder, training = tracer.recorder, tracer.training
    if private.running_node() is None and tracer.graphs.capture is None:
        with recorder.lock:
            at = recorder.op_context.of(frame)
            training.backward_passes += 1
            clock = training.steps or training.backward_passes - 1
            values = fresh_values(recorder, [root for root in roots if isinstance(root, Tensor)], at)
            recorder.tape.settle()
            # A sampler takes `autograd.grad` of a proposal that it may yet reject.
            trains = kwargs.get("accumulate_grad", True) or training.is_training
            for value in values:
                recorder.judge.backward(value, *at, scaled=training.scaling, clock=clock, trains=trains)
    del roots, args, kwargs
    recorder.op_context.enter_backward()
    try:
        yield
    finally:
        recorder.op_context.leave_backward()


def optimizer_made(tracer: Tracer, frame: FrameType, optimizer: Any, *args: Any, **kwargs: Any) -> Watch:
    tracer.recorder.judge.tests.optimizers.add(optimizer)
    tracer.training.optimizer_site = tracer.recorder.op_context.of(frame)[0]
    yield


def schedule_made(tracer: Tracer, frame: FrameType, *args: Any, **kwargs: Any) -> Watch:
    tracer.training.schedule_site = tracer.recorder.op_context.of(frame)[0]
    yield


def loss_scaled(tracer: Tracer, frame: FrameType, scaler: Any, *args: Any, **kwargs: Any) -> Watch:
    tracer.training.scaling |= scaler.is_enabled()
    yield


def scaler_step(tracer: Tracer, frame: FrameType, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Watch:
    recorder, training = tracer.recorder, tracer.training
    at, steps = recorder.op_context.of(frame), training.steps
    yield
    if tracer.watching and tracer.graphs.capture is None:
        with recorder.lock:
            recorder.tape.settle()
            recorder.judge.scaler_stepped(id(optimizer), *at)
    training.scaling = False
    if training.steps == steps:
        tracer.count_step()


def hook_optimizers(find_tracer: Callable[[], Tracer | None]) -> Callable[[], None]:
    @private.uncompiled
    def before(optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or (tracer := find_tracer()) is None or not tracer.watching:
            return
        recorder = tracer.recorder
        recorder.op_context.threads.own.has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        with recorder.record_tracer_errors("an optimizer step"), private.no_torch_function():
            tracer.training.begin_step(optimizer, recorder.op_context.of(sys._getframe(1)))

    @private.uncompiled
    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or (tracer := find_tracer()) is None:
            return
        recorder = tracer.recorder
        with recorder.record_tracer_errors("an optimizer step"):
            at = recorder.op_context.of(sys._getframe(1))
            if at[0].optimizer_steps > 1 or tracer.graphs.capture is not None:
                return
            if tracer.watching:
                with recorder.lock, private.no_torch_function():
                    tracer.training.end_step(optimizer, at)
        tracer.count_step()
        try:
            tracer.deliver()
        except BaseException as error:
            hide_own_frames(error)
            raise

    handles = optimizers.register_optimizer_step_pre_hook(before), optimizers.register_optimizer_step_post_hook(after)

    def unhook() -> None:
        for handle in handles:
            handle.remove()

    return unhook


def _weights(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
