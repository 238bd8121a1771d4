"""The guard for a loop as it is written: a check before each update, with no step function to cut short."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tensorsan._errors import TensorsanError
from tensorsan._frontends.torch.private import is_capturing, running_node
from tensorsan._guard.machine import Machine, State
from tensorsan._guard.options import Options
from tensorsan._guard.torch import adoption, hooks, private, saves, update_hooks
from tensorsan._guard.torch.call import Call
from tensorsan._guard.torch.diagnose import diagnose
from tensorsan._guard.torch.dropped_gradients import DroppedGradients
from tensorsan._guard.torch.guard import Guard
from tensorsan._guard.torch.loop_replay import LoopReplay
from tensorsan._guard.torch.model_calls import ModelCall
from tensorsan._guard.torch.pending_update import PendingUpdate
from tensorsan._guard.torch.probe import Probe
from tensorsan._guard.torch.snapshot import BufferCopy
from tensorsan._guard.torch.step import Step
from tensorsan._guard.torch.step_check import StepCheck, Verdict
from tensorsan._guard.torch.watched import Watched, weights_of
from tensorsan._report import NumericsError

_OWNER = "_tensorsan_guard"
_MOST_LOSSES = 1024
_RESETS_WITH_NO_UPDATE = 8
_IN_BACKWARD = (
    "the guard cannot hold back an optimizer that steps inside the backward pass, since the other gradients are not "
    "known by then; use `tensorsan run` without --guard"
)
_NO_UPDATE = (
    "the gradients keep being reset, and no optimizer of the guard's has stepped. Give it the optimizer that the loop "
    "uses. One whose step is compiled or in a CUDA graph cannot be held back"
)
_UNSEEN_HARM = (
    "the weights hold NaN, and it has seen no update. Step the optimizer with its hooks, and in no CUDA graph"
)
_CAPTURED = "the optimizer's step is in a CUDA graph, where it cannot be held back. Step it outside the graph"


class LoopGuard(Guard):
    """Its optimizers keep it alive, and it does not keep them, so that `del optimizer` still frees their state."""

    def __init__(self, watched: Watched, scaler: Any, options: Options) -> None:
        self._probe, self._buffers = Probe(), BufferCopy()
        self._step: Step | None = None
        """The window under way, from its first call of the model or backward pass."""
        self._checked_for: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """The optimizers that have used the gradients of the last check."""
        self._scaled_losses: list[Tensor] | None = None
        self._resets = self._updates = 0
        self._steps_of_all = Machine.steps_in_process
        self._has_new_optimizer = False
        self._schedules: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        """For each scheduler and weight average, how many updates had been made when it last stepped."""
        self._updates_of: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._zeroed: set[int] = set()
        """The ids of the weights whose gradients `zero_grad` has reset since the last backward pass."""
        self._dropped = DroppedGradients(watched)
        self._thread: int | None = None
        """The one that last called the model."""
        self._strangers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        super().__init__(watched, scaler, options)
        self._replay = LoopReplay(self._calls, follows=options.on_fault == "skip")
        for optimizer in watched.optimizers:
            vars(optimizer)[_OWNER] = self
        hooks.loops.add(self)
        adoption.forget(watched)

    @property
    def has_trained(self) -> bool:
        return self._checker.has_trained

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._strangers and not self.watched.is_trained_by(optimizer):
            self._strangers.add(optimizer)
        return optimizer not in self._strangers

    def add_optimizer(self, optimizer: Optimizer) -> None:
        super().add_optimizer(optimizer)
        self._has_new_optimizer = True
        vars(optimizer)[_OWNER] = self

    def give_way(self, optimizer: Optimizer) -> None:
        """A newer guard has this optimizer now."""
        self._window.forget_drop()
        self.watched.remove_optimizer(optimizer)
        update_hooks.stop_listening_to(optimizer, self)
        vars(optimizer).pop(_OWNER, None)
        if not self.watched.optimizers:
            self.detach()

    def detach(self) -> None:
        hooks.loops.discard(self)
        self._replay.stop_tracing()
        for optimizer in self.watched.optimizers:
            if vars(optimizer).get(_OWNER) is self:
                del vars(optimizer)[_OWNER]
        super().detach()

    def is_model(self, module: Module) -> bool:
        if not self._has_run:
            self._open()
        if self._has_new_optimizer:  # or its model's first call and loss would go unseen
            self._has_new_optimizer = False
            self.watched.refresh(self._probe)
        return super().is_model(module)

    def called_without_gradients(self, module: Module) -> None:
        """In training mode such a call writes to the buffers too, as for pseudo-labels or a reentrant checkpoint."""
        if not (self._calls.current or self.watched.is_partitioned):
            with torch.inference_mode(False):
                self.watched.adopt(module, self._probe)
                self._early_buffers.take()

    def zeroed(self, owner: Module | Optimizer) -> None:
        if self._step is not None and self._step.call.passes and not self.watched.is_partitioned:
            self._zeroed.update(map(id, filter(self.watched.has_weight, weights_of(owner))))

    def model_called(self, module: Module, args: Any, kwargs: Any) -> ModelCall | None:
        step, self._thread = self._open(), threading.get_ident()
        self.watched.adopt(module, self._probe)
        # Neither an evaluation nor another model's backward pass begins the window.
        is_first = not self._calls.current or (module.training and not self._calls.has_training())
        if not self._buffers.is_of(self.watched.slots) or (is_first and step.place is None):
            self._buffers.take(self.watched.slots)
        return self._calls.add(module, args, kwargs, self._here(), self._has_gone_bad)

    def scaled(self, scaler: Any, losses: list[Tensor]) -> None:
        if not self._is_in_another_thread():
            self._open().call.scaler, self._scaled_losses = scaler, losses

    def backward(self, losses: list[Tensor]) -> None:
        """A pass is about to fill gradients. It may be that of another model."""
        if self._is_in_another_thread():
            return
        losses, self._scaled_losses = losses if self._scaled_losses is None else self._scaled_losses, None
        step, window, calls = self._open(), self._window, self._calls
        window.forget_drop()
        if step.call.passes and (not self.watched.has_gradients() or self._were_zeroed()):
            self._restart(step)
        self._zeroed.clear()
        # Where no call is ever seen, as in a compiled step, any pass is taken for this model's.
        if calls.has_new or not calls.has_seen_any:
            step.call.losses = [*step.call.losses[-_MOST_LOSSES:], *losses]
            step.place = self._here()
        calls.differentiated()
        step.call.passes += 1
        step.call.fills_gradients = True
        window.add_call()

    def holds_schedule(self, scheduler: object, optimizer: Optimizer) -> bool:
        """A scheduler that steps after each update passes over one that was skipped."""
        # A wrapper such as SAM makes its updates through another optimizer.
        return self._passes_over(scheduler, self._updates_of.get(optimizer) or sum(self._updates_of.values()))

    def holds_average(self, average: Module, model: Module) -> bool:
        return self.watched.is_model(model) and self._passes_over(average, sum(self._updates_of.values()))

    def begin_update(self, update: PendingUpdate) -> bool:
        if running_node() is not None:
            raise TensorsanError(_IN_BACKWARD)
        if is_capturing():
            self._checker.leave_unchecked(_CAPTURED)
            return True
        optimizer = update.optimizer
        if self._repeats_held_update(optimizer) or self._window.holds(optimizer):
            self._dropped.note(keep_all=self._step is None or not self._step.call.passes)
            return False
        # Gradients that came with no backward pass, as from a CUDA graph, are new if the last ones have been used.
        is_new = not self._checked_for or optimizer in self._checked_for
        is_new |= self._step is not None and self._step.call.passes > max(self._step.passes_seen, 0)
        if is_new or self._recheck(update, self._probe) is not None:
            if self._step is not None and self.watched.has_new_groups():
                self.watched.refresh(self._probe)
            step = self._open()
            self._number_steps()
            self._checked_for.clear()
            step.update = update
            self._check_update(step, update)
            if not self._checker.is_pending and not self._passes(step, optimizer):
                return False
        self._checked_for.add(optimizer)
        self._let_update_begin(optimizer)
        return True

    def end_update(self, optimizer: Optimizer) -> None:
        if is_capturing():
            return
        if self._checker.is_pending and (step := self._step) is not None:
            was_called_off = self._checker.finish(step)
            if self._passes(step, optimizer) and was_called_off:
                private.step_without_hooks(optimizer)
        if not self.machine.dropped:
            self.machine.passed()
            self._updates_of[optimizer] = self._updates_of.get(optimizer, 0) + 1
        self._updates, self._step = self._updates + 1, None
        self._dropped.leave_zeros()
        if not self._calls.current:
            self._buffers.take(self.watched.slots)
        self._close_window(optimizer)
        self._replay.after_update(self.machine.step, self._checker.peaks, self._here())

    def _open(self) -> Step:
        if self._step is None:
            self.watched.refresh(self._probe)
            self._step, self._has_run = Step(Call(self), self.watched, self._probe), True
            if not self._buffers.is_of(self.watched.slots):
                self._buffers.take(self.watched.slots)
        return self._step

    def _passes_over(self, follower: object, updates: int) -> bool:
        if self.machine.state is State.HELD and self._schedules.get(follower, 0) == updates:
            return True
        self._schedules[follower] = updates
        return False

    def _is_in_another_thread(self) -> bool:
        """Whether this thread last called another guard's model, so that its backward pass belongs to that guard."""
        here = threading.get_ident()
        if self._thread in (None, here):
            return False
        return any(isinstance(loop, LoopGuard) and loop._thread == here for loop in list(hooks.loops))

    def _repeats_held_update(self, optimizer: Optimizer) -> bool:
        """A second step on the zeros that a skip has left would still move the weights, by momentum and decay."""
        if optimizer not in self._window.held or self.watched.is_partitioned:
            return False
        check = self._count_gradients(optimizer, self._probe)
        peaks = check.peaks.get("gradient", ((), ()))[1]
        return not self._checker.ranks(trains=True).most(bool(check.bad) or not peaks or any(peaks))

    def _were_zeroed(self) -> bool:
        """Whether `zero_grad` has reset all that the window's passes can have filled."""
        if not self._zeroed:
            return False
        called = [weight for module in self._calls.differentiated_modules() for weight in module.parameters()]
        filled = filter(self.watched.has_weight, called or self.watched.weights)
        return all(id(weight) in self._zeroed or weight.grad is None for weight in filled)

    def _restart(self, step: Step) -> None:
        """The program has discarded the window's gradients itself."""
        step.call.losses = []
        self._calls.forget_differentiated()
        # If another guard has seen a step since, the pass was that of another loop.
        steps, self._steps_of_all = self._steps_of_all, Machine.steps_in_process
        self._resets += self._calls.has_new or (not self._calls.has_seen_any and steps == self._steps_of_all)
        if self._resets == _RESETS_WITH_NO_UPDATE and not self._updates:
            self._checker.leave_unchecked(_NO_UPDATE)

    def _has_gone_bad(self) -> bool:
        """Whether the calls so far are needed for a replay. This rank asks alone."""
        groups = self._open().call.tensors(self.watched, trains=True)
        found = StepCheck(self._probe, {kind: groups[kind] for kind in ("loss", "gradient")}).finish().bad
        self._probe.silence()
        return bool(found)

    def _passes(self, step: Step, optimizer: Optimizer) -> bool:
        """Act on the verdict. Returns whether the update may go on, unless it raises."""
        try:
            self._refuse_unskipped_overflow(step)
            if step.verdict > Verdict.OVERFLOW and not self._is_harmless(step, optimizer):
                return False
            number = self.machine.step
            if (spike := self._spikes.review(optimizer, self._here)) is None:
                return True
            self._drop(step, optimizer)
            self.machine.spike(spike, number, skipped=True)
            return False
        except NumericsError as error:
            # The update is never finished, and the program may catch the error and go on.
            self._abandon(step)
            error.__traceback__ = None
            raise

    def _is_harmless(self, step: Step, optimizer: Optimizer) -> bool:
        context = self._context(step)
        self._dropped.note(keep_all=not step.call.passes)
        step.batch, step.random = self._calls.inputs(), self._calls.first_random_state()
        try:
            with saves.unchecked(), hooks.unwatched():
                report = diagnose(step, context, self._replay.of(step, context, self._buffers, self._here()))
        except BaseException:
            # After Ctrl-C a program often saves a checkpoint.
            self._drop(step, optimizer)
            self._abandon(step)
            raise
        if report is None:
            self._allow(step)
            step.verdict = Verdict.HEALTHY
            self._dropped.forget()
            return True
        self._drop(step, optimizer)
        self._tell_fault(step, report, context.number)
        return False

    def _drop(self, step: Step, optimizer: Optimizer) -> None:
        self._call_update_off(optimizer)
        step.undo_update()
        self._window.drop(call_failed=False)
        self._dropped.note(keep_all=not step.call.passes)
        self.watched.drop_gradients(in_place=not step.call.passes)
        self._buffers.restore()
        self._early_buffers.mend()

    def _abandon(self, step: Step) -> None:
        if step.call.scaler is not None:
            private.forget_step(step.call.scaler)
        self._step = None
        self._early_buffers.forget()
        self._dropped.forget()
        self._checked_for.clear()
        self._calls.next_window(healthy=False)
        self._window.close()
        self._window.forget_drop()

    def _finish(self, *, raises: bool) -> None:
        """A step without hooks, as in a CUDA graph that is older than the guard, leaves no other sign."""
        if self._is_attached and not self.has_trained and os.getpid() == self._pid:
            found = StepCheck(Probe(), {"weight": self.watched.all_weights()}).finish().bad
            if any(bad.counts.nan and self.watched.is_news(bad) for bad in found):
                self._checker.leave_unchecked(_UNSEEN_HARM)
        super()._finish(raises=raises)

    def _find_buffers(self, module: Module) -> None:
        self.watched.adopt(module, self._probe)

    def _may_undo_buffers(self) -> bool:
        return False

    def __del__(self) -> None:
        if not sys.is_finalizing() and self._is_attached:
            adoption.remember(self.watched, self.machine)
        super().__del__()

    def __reduce__(self) -> tuple[type, Sequence[object]]:
        """An optimizer of the program's own may pickle all of its attributes."""
        return tuple, ()


update_hooks.on_unguarded_step.append(functools.partial(adoption.adopt, LoopGuard))
