"""The course of training: backward passes, optimizer steps and loss scalers."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import optimizer as optimizers

from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.buffers import Buffer
from tensorsan._frontends.torch.call_sites import Site
from tensorsan._frontends.torch.dtypes import FORMATS
from tensorsan._frontends.torch.external_inputs import own_rank
from tensorsan._frontends.torch.health import HealthMeter
from tensorsan._frontends.torch.host_reads import recounted
from tensorsan._frontends.torch.leftovers import Leftovers
from tensorsan._frontends.torch.magnitudes import StepPeaks, largest
from tensorsan._frontends.torch.names import live_objects, outermost, weight_names
from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.patches import Watch
from tensorsan._frontends.torch.pending import Queued
from tensorsan._frontends.torch.recorder import Recorder
from tensorsan._frontends.torch.safe_updates import SafeUpdates
from tensorsan._frontends.torch.tensor_values import TensorValue
from tensorsan._trace.frames import hide_own_frames
from tensorsan._trace.places import Place, When
from tensorsan._trace.records import Backward, ExternalWrite, Optimizers, Program, ScalerStep, Step, UseKind

_KINDS = "gradient", "weight"
_HEALTH = "the health of training"


class Training:
    def __init__(self, recorder: Recorder, on_step: Callable[[], None]) -> None:
        self.recorder, self.session, self._on_step = recorder, recorder.session, on_step
        self.magnitudes = StepPeaks(recorder)
        self.steps = 0
        self.backward_passes = 0
        self.scaling = False
        """Whether a loss scaler has scaled a loss since its last step."""
        self.scaler: weakref.ref[Any] | None = None
        """The loss scaler whose step is running."""
        self.health: HealthMeter | None = None
        self.optimizer_site: Site | None = None
        self.is_replay = False
        """Whether the trace is of one step that a guard runs again."""
        self.schedule_site: Site | None = None
        self._before_step: dict[int, tuple[list[object], Queued]] = {}
        """By optimizer: a version of each weight, and the point on the tape by which the gradients are counted."""
        self._updates: weakref.WeakKeyDictionary[object, SafeUpdates] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakSet[object] = weakref.WeakSet()
        """Those that were made in the trace."""
        self._listed_optimizers: list[int] = []
        self._leftovers = Leftovers(recorder)
        self._passes_at_last_step = 0

    @property
    def is_training(self) -> bool:
        return bool(self.steps or self.optimizer_site or self.is_replay)

    def program(self) -> Program:
        known = self.steps or self.optimizer_site
        has_optimizer = bool(known) or next(live_objects(torch.optim.Optimizer), None) is not None
        kinds = {type(each).__name__ for each in (*self._optimizers, *self._updates) if not hasattr(each, "optimizer")}
        return Program(has_optimizer, self.optimizer_site, own_rank(), kinds.pop() if len(kinds) == 1 else None)

    def trains(self) -> bool:
        """Whether there is an optimizer for the traced code. One for weights that no op has touched is another's."""
        weights = (weight for each in live_objects(torch.optim.Optimizer) for weight in _weights(each))
        storages = self.recorder.storages
        return self.is_training or any(storages.record_of(part) for each in weights for part in storages.parts(each))

    def measure_health(self, is_due: Callable[[int, int], bool]) -> None:
        def names(weights: Sequence[Tensor]) -> list[str]:
            return weight_names(weights, outermost(self.recorder.op_context.places.modules()))

        self.health = HealthMeter(names, is_due, self.session.emit)

    def count_step(self) -> None:
        self.steps += 1
        self._passes_at_last_step = self.backward_passes
        self.recorder.op_context.set_step(self.steps)
        self._on_step()

    def resume(self, step: int) -> None:
        """What follows is one step of a longer run. It may be an optimizer's closure."""
        self.steps, self.is_replay = step, True
        self.recorder.op_context.set_step(step)
        self.recorder.op_context.set_closure(True)

    def add_optimizer(self, optimizer: object, site: Site) -> None:
        self.optimizer_site = site
        self._optimizers.add(optimizer)
        self._list_optimizers()

    def finish(self, at: At) -> None:
        self._list_optimizers()
        self._leftovers.at_end(at)
        if self.health:
            self.health.collect(wait=True)

    def begin_step(self, optimizer: torch.optim.Optimizer, at: At) -> None:
        self.recorder.setting = self._bad_setting(optimizer, at)
        weights = _weights(optimizer)
        serials = zip(self.recorder.storages.records.serials(weights), weights, strict=True)
        if self.recorder.capture is not None:
            return
        with self.recorder.lock:
            self.recorder.pending.backlog.flush()
            versions = [serial or self._record(weight) for serial, weight in serials]
            self._updates.setdefault(optimizer, SafeUpdates()).begin(optimizer, self.recorder.storages.records)
            self._before_step[id(optimizer)] = versions, self.recorder.pending.in_turn()
            if self.health and at[0].optimizer_steps <= 1:
                with self.session.record_tracer_errors(_HEALTH):
                    self.health.before_update(optimizer, self.steps, lambda: at[0], self._loss_scale)

    def _loss_scale(self) -> float | None:
        if self.scaler is None or (scaler := self.scaler()) is None or not scaler.is_enabled():
            return None
        with private.unobserved():
            return float(scaler.get_scale())

    def _bad_setting(self, optimizer: torch.optim.Optimizer, at: At) -> tuple[str, Place] | None:
        for group in optimizer.param_groups:
            for name, number in group.items():
                if isinstance(number, float | np.floating) and math.isnan(number):
                    schedule = self.schedule_site if name == "lr" else None
                    return "learning rate" if name == "lr" else name, schedule or at[0]
        return None

    def end_step(self, optimizer: torch.optim.Optimizer, at: At) -> None:
        recorder, records = self.recorder, self.recorder.storages.records
        weights = _weights(optimizer)
        versions, begun = self._before_step.pop(id(optimizer), ([], None))
        values: list[TensorValue] = []
        in_hook: list[int] = []
        with recorder.counter.batch():
            for index, (weight, serial) in enumerate(zip(weights, records.serials(weights), strict=True)):
                old = versions[index] if index < len(versions) else None
                record = serial or self._record(weight)
                if serial and serial != old:
                    in_hook.append(index)
                elif type(record) is TensorValue and record is not old:
                    values.append(record)
                elif old is not None and record != old and self._updated_in_rows(weight):
                    values.append(recorder.storages.at_most(weight))
                elif weight.grad is not None:
                    values += self._count_unseen_update(optimizer, weight, at)
        gradients, new_weights = (self.magnitudes.take(kind, self.steps, optimizer, weights) for kind in _KINDS)
        pending, updates, number = recorder.pending, self._updates.setdefault(optimizer, SafeUpdates()), id(optimizer)

        def judge() -> None:
            peaks = new_weights()
            updates.largest_weight = largest(peaks)
            written = [peaks[index] for index in in_hook]
            rest = [each for each in written if isinstance(each, TensorValue)]
            self._emit_step(values + rest, at, number, [each for each in written if isinstance(each, float)])

        # A step that may be bad is waited for, lest the program save it over a good checkpoint.
        plain = in_hook and not (values or pending.idle or recorder.op_context.thread.has_closure)
        safe = plain and updates.end(optimizer, weights, records)
        if safe and begun:
            pending.settle_up_to(begun)
        else:
            pending.settle()
        largest_gradient = largest(gradients())
        if not (updates.allow(largest_gradient) and safe) or self.session.wants_reads:
            pending.settle()
        pending.in_turn(judge)
        self._leftovers.after_step(at)
        if self.health:
            with self.session.record_tracer_errors(_HEALTH):
                self.health.after_update(optimizer, largest_gradient)

    def end_compiled_step(self, weights: list[Tensor], at: tuple[Place, When]) -> bool:
        """A compiled optimizer runs no hook, and shows only by the weights that it writes, in one graph or several.

        Returns whether this graph began a step.
        """
        with self.recorder.lock:
            self.step_not_sampled(weights, "compiled")
            values = [self.recorder.storages.read(weight, at) for weight in weights]
            self.recorder.pending.settle()
            self._emit_step(values, at)
        return self._passes_at_last_step != self.backward_passes

    def step_not_sampled(self, weights: Sequence[Tensor], how: str) -> None:
        """Only 16-bit weights are listed, since updates to wider ones seldom go wrong without a NaN or Inf."""
        if self.health and any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights):
            self.session.leave_unchecked("the health of updates to 16-bit weights", f"the optimizer is {how}")

    def _emit_step(
        self,
        weights: list[TensorValue],
        at: tuple[Place, When],
        optimizer: int | None = None,
        peaks: Sequence[float] = (),
    ) -> None:
        """`peaks` are the largest magnitudes of further weights, which are finite."""
        bad = [value for value in weights if not value.finite]
        self.recorder.pending.use(UseKind.STATE, bad, "in the weights after an optimizer step", at, "weight")
        self._list_optimizers()
        peaks = [*peaks, *(value.max_abs for value in weights)]
        self.session.emit(Step(at[1], optimizer, max(peaks, default=0.0), idle=not peaks))

    def _list_optimizers(self) -> None:
        if (alive := sorted(map(id, self._optimizers))) != self._listed_optimizers:
            self._listed_optimizers = alive
            self.session.emit(Optimizers(alive))

    def _count_unseen_update(self, optimizer: Any, weight: Tensor, at: At) -> list[TensorValue]:
        """The step may have run in an extension's kernel."""
        storages = self.recorder.storages
        found = []
        for part in storages.parts(weight) if weight.dtype in FORMATS else ():
            record = storages.record_of(part)
            if record is not None and (isinstance(record, TensorValue) or not record.stale) and weight.grad is not None:
                gradient = (storages.read(weight.grad, at),)
                op = f"{type(optimizer).__name__}.step"
                storages.expose(
                    part, ExternalWrite(op, at[0], When("optimizer", at[1].step), "unseen_kernel", gradient)
                )
            found.append(storages.recount(part, at))
        return found

    def _record(self, weight: Tensor) -> object:
        """Something that changes with each write to the weight that the tape sees."""
        plain = type(weight) is torch.nn.Parameter and weight.layout is torch.strided
        record = self.recorder.storages.record_of(weight) if plain else None
        return (record.latest,) if isinstance(record, Buffer) else record

    def _updated_in_rows(self, weight: Tensor) -> bool:
        """Whether the censuses of the rows that a sparse step wrote tell all that is new."""
        storages = self.recorder.storages
        if weight.grad is None or not weight.grad.is_sparse or not storages.is_current(weight):
            return False
        return not any(value.bad for value in storages.recorded(weight))


def backward(training: Training, frame: FrameType, roots: Any, *args: Any, **kwargs: Any) -> Watch:
    """A loss on a GPU is waited for only once the whole pass is queued, so that the GPU does not run dry."""
    recorder, last, health = training.recorder, None, training.health
    casts = contextlib.ExitStack()
    if private.running_node() is None and recorder.capture is None:
        with recorder.lock:
            at = recorder.op_context.of(frame)
            training.backward_passes += 1
            clock = training.steps or training.backward_passes - 1
            values = recounted(recorder, [root for root in roots if isinstance(root, Tensor)], at)
            # A sampler takes `autograd.grad` of a proposal that it may yet reject.
            trains = kwargs.get("accumulate_grad", True) or training.is_training
            for value in values:
                record = Backward(value, *at, training.scaling, clock, trains)
                last = recorder.pending.in_turn(functools.partial(recorder.session.emit, record))
            if health and health.wants_backward and kwargs.get("accumulate_grad", True):
                casts.enter_context(health.casts.watching(roots))
    elif recorder.capture is not None and private.running_node() is None and kwargs.get("accumulate_grad", True):
        with recorder.lock:
            tensors = [root for root in roots if isinstance(root, Tensor)]
            recorder.capture.backward(tensors, recorder.op_context.of(frame), scaled=training.scaling)
            del tensors
    del roots, args, kwargs
    recorder.op_context.nodes.enter_backward()
    try:
        with casts:
            yield
    finally:
        recorder.op_context.nodes.leave_backward()
    if last and not last.is_done and recorder.records():
        with recorder.lock:
            recorder.pending.settle_up_to(last)


def optimizer_made(training: Training, frame: FrameType, optimizer: Any, *args: Any, **kwargs: Any) -> Watch:
    with training.recorder.lock:
        training.add_optimizer(optimizer, training.recorder.op_context.of(frame)[0])
    yield


def schedule_made(training: Training, frame: FrameType, *args: Any, **kwargs: Any) -> Watch:
    training.schedule_site = training.recorder.op_context.of(frame)[0]
    yield


def loss_scaled(training: Training, frame: FrameType, scaler: Any, *args: Any, **kwargs: Any) -> Watch:
    training.scaling |= scaler.is_enabled()
    yield


def scaler_step(training: Training, frame: FrameType, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Watch:
    recorder = training.recorder
    at, steps = recorder.op_context.of(frame), training.steps
    training.scaler = weakref.ref(scaler)
    try:
        yield
    finally:
        training.scaler = None
    if recorder.watching and recorder.capture is None:
        with recorder.lock:
            recorder.pending.settle()
            recorder.session.emit(ScalerStep(id(optimizer), *at))
    training.scaling = False
    if recorder.capture is not None:
        recorder.capture.scaler_stepped(optimizer, at)
    elif training.steps == steps:
        training.count_step()


def hook_optimizers(find: Callable[[], Training | None]) -> Callable[[], None]:
    @private.uncompiled
    def before(optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or (training := find()) is None or not training.recorder.watching:
            return
        recorder = training.recorder
        recorder.op_context.set_closure(any(map(callable, (*args[1:], *kwargs.values()))))
        with recorder.session.record_tracer_errors("an optimizer step"), private.no_torch_function():
            training.begin_step(optimizer, recorder.op_context.of(sys._getframe(1)))

    @private.uncompiled
    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or (training := find()) is None:
            return
        recorder = training.recorder
        with recorder.session.record_tracer_errors("an optimizer step"):
            at = recorder.op_context.of(sys._getframe(1))
            if at[0].optimizer_steps > 1:
                return
            if recorder.capture is not None:
                with recorder.lock, private.no_torch_function():
                    training.step_not_sampled(_weights(optimizer), "captured in a CUDA graph")
                    recorder.capture.stepped(optimizer, _weights(optimizer), at)
                return
            if recorder.watching:
                with recorder.lock, private.no_torch_function():
                    training.end_step(optimizer, at)
        training.count_step()
        try:
            recorder.session.deliver_news()
        except BaseException as error:
            hide_own_frames(error)
            raise

    handles = optimizers.register_optimizer_step_pre_hook(before), optimizers.register_optimizer_step_post_hook(after)

    def unhook() -> None:
        for handle in handles:
            handle.remove()

    return unhook


def _weights(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """One whose constructor has failed has none."""
    return [weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]]
