"""What both forms of the PyTorch guard do around an update: health, spikes, and the harm that an update has done."""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tensorsan._frontends.torch.call_sites import Places
from tensorsan._frontends.torch.private import is_capturing
from tensorsan._guard.machine import Machine
from tensorsan._guard.options import Options
from tensorsan._guard.torch import deepspeed, deepspeed_hooks, harm, hooks, private, saves, scaler_hooks, update_hooks
from tensorsan._guard.torch.call import current_call
from tensorsan._guard.torch.deepspeed_view import by_weight, release, weight_of
from tensorsan._guard.torch.diagnose import StepContext
from tensorsan._guard.torch.early_buffers import EarlyBuffers
from tensorsan._guard.torch.findings import Update
from tensorsan._guard.torch.model_calls import ModelCall, ModelCalls
from tensorsan._guard.torch.outputs import Outcome, Outputs, Reading
from tensorsan._guard.torch.overflows import Overflows
from tensorsan._guard.torch.pending_update import PendingUpdate
from tensorsan._guard.torch.probe import Probe
from tensorsan._guard.torch.ranks import Ranks
from tensorsan._guard.torch.spike_review import SpikeReview
from tensorsan._guard.torch.step import Step
from tensorsan._guard.torch.step_check import Bad, StepCheck, Verdict
from tensorsan._guard.torch.verdict import StepChecker
from tensorsan._guard.torch.watched import Watched, weights_of
from tensorsan._guard.torch.window import Window
from tensorsan._log import log
from tensorsan._report import Report
from tensorsan._trace.places import Place
from tensorsan._tracers.health import TrainingHealth

_MENDED = "A call in training mode before step %d made the buffer %s non-finite. The guard has put the buffers back."

_alive: weakref.WeakSet[Guard] = weakref.WeakSet()


class Guard:
    """A subclass says when a step is checked, and how a bad one is replayed and undone."""

    _is_attached = False

    def __init__(self, watched: Watched, scaler: Any, options: Options) -> None:
        deepspeed_hooks.find_engines(watched.models, watched.optimizers)
        self.machine = Machine(options)
        self.watched = watched
        self._window = Window(self.machine)
        self._checker = StepChecker(watched, self._window)
        self._calls, self._overflows = ModelCalls(), Overflows()
        self._outputs, self._early_buffers = Outputs(), EarlyBuffers(watched)
        self._evaluation: Reading | None = None
        """The last call in training mode, if its line is not known to be part of each step."""
        self._spikes = SpikeReview(self._checker, self._window, watched, self._calls)
        self._health = TrainingHealth(lambda parts: watched.names_of(list(map(weight_of, parts))))
        self._measuring: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """The optimizers whose update the health probe has seen begin."""
        self._places, self._pid = Places(), os.getpid()
        self._has_run = self._harm_reported = False
        self._is_numbered = options.first_step is not None
        update_hooks.install()
        scaler_hooks.install()
        if scaler is not None:
            scaler_hooks.listen_to(scaler)
        self._stop_listening = hooks.listen(self), saves.listen(self)
        for optimizer in watched.optimizers:
            update_hooks.listen_to(optimizer, self)
        self._is_attached = True
        _alive.add(self)

    def close(self) -> None:
        """Stop guarding. Raises if the last update did harm."""
        try:
            self._finish(raises=True)
        finally:
            self.detach()

    def detach(self) -> None:
        self._is_attached = False
        _alive.discard(self)
        for optimizer in self.watched.optimizers:
            update_hooks.stop_listening_to(optimizer, self)
        for stop in self._stop_listening:
            stop()

    def number_from(self, step: int) -> None:
        self.machine.step, self._is_numbered = step, True

    @private.never_traced
    def check_state(self, *, all_ranks: bool, saving: bool, optimizers: bool) -> None:
        """Raise if a checkpoint would now hold harmed values, which a step finds only after the save.

        `all_ranks` says that every rank is sure to make this call. With a sharded model, every rank must.
        """
        ranks, harmed = self._checker.ranks(trains=all_ranks), self._harmed(optimizers=optimizers)
        if ranks.most(bool(harmed)):
            self._raise_harm(harmed, ranks, refused=saving)

    def check_saved(self, found: Sequence[Bad], *, refused: bool) -> None:
        # Once the program has been told, it may save a copy of the harmed weights, to study them.
        is_untold = not self._harm_reported
        if harm.is_among(harmed := self._harmed(), [bad.tensor for bad in found], copies_too=is_untold):
            self._raise_harm(harmed, Ranks(), refused=refused)
        if is_untold and self._checker.updates and (harmed := harm.find_in_gathered(self.watched, found)):
            self._raise_harm(harmed, Ranks(), refused=refused)

    def take_over(self, older: Guard) -> None:
        """A trainer that trains again gets a new guard, and its model may still be harmed."""
        self.watched.take_over(older.watched)
        self._checker.updates.update(older._checker.updates)
        older.detach()

    def watches(self, model: Module) -> bool:
        return self.watched.has_weights_of(model)

    def begin_update(self, update: PendingUpdate) -> bool:
        raise NotImplementedError

    def end_update(self, optimizer: Optimizer) -> None:
        raise NotImplementedError

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self.watched.add_optimizer(optimizer)
        update_hooks.listen_to(optimizer, self)

    def give_way(self, optimizer: Optimizer) -> None:
        self._window.forget_drop()

    def adopts(self, optimizer: Optimizer) -> bool:
        watched = self.watched
        if not watched.optimizers or watched.engines or not all(map(watched.has_weight, weights_of(optimizer))):
            return False
        self.add_optimizer(optimizer)
        return True

    def is_model(self, module: Module) -> bool:
        return self.watched.is_model(module)

    def model_called(self, module: Module, args: Any, kwargs: Any) -> ModelCall | None:
        raise NotImplementedError

    def begin_reading(self, module: Module) -> Reading | None:
        if not (self._is_attached and self.watched.is_model(module)):
            return None
        trains = bool(self.watched.optimizers)
        reading = self._outputs.begin(self._here(), self.machine.step, _current_outcome(), module, trains=trains)
        # Before the first update no line is known, and the next call with gradients may be the one that trains.
        may_train = reading.has_graph and self._is_first_window
        if reading.is_usual or (may_train and self._evaluation and self._evaluation.place is not reading.place):
            self._mend_buffers()
        if not reading.is_usual and trains and module.training and self.machine.options.on_fault == "skip":
            with torch.inference_mode(False):
                self._find_buffers(module)
            self._early_buffers.take()
            self._evaluation = reading
        return reading

    def owns(self, weight: Tensor | None) -> bool:
        return self._is_attached and weight is not None and self.watched.owns(weight)

    def begin_graph_reading(self) -> Reading:
        trains = bool(self.watched.optimizers)
        return self._outputs.begin(self._here(), self.machine.step, _current_outcome(), trains=trains)

    def clipping_values(self, gradients: Sequence[Tensor]) -> None:
        """`clip_grad_value_` is about to make any Inf finite, where the check cannot see it."""
        if self._is_attached and not self.machine.dropped:
            clipped = set(map(id, gradients))
            own = [each for each in zip(*self.watched.trained()["gradient"], strict=True) if id(each[1]) in clipped]
            self._outputs.read_clipped(own, self._here(), self.machine.step, _current_outcome())

    def reloaded(self) -> None:
        self._is_numbered = self.machine.options.first_step is not None
        self._spikes.forget()
        self._checker.weight_checks.reloaded()

    def clipped(self, weights: Sequence[Tensor], norm: Tensor) -> None:
        if self._is_attached and not self.machine.dropped and any(map(self.watched.has_weight, weights)):
            self._window.add_norm(norm, self._here())

    def _mend_buffers(self) -> None:
        """Training goes on after an evaluation, whose NaN in the running statistics is to cost no update."""
        call, self._evaluation = self._evaluation, None
        # A model's very first call may write a mask to a buffer.
        if call and not call.is_reached and (name := self._early_buffers.mend(only_statistics=self._is_first_window)):
            self._outputs.leave_out(call)
            log.warning(_MENDED, self.machine.step, name)

    @property
    def _is_first_window(self) -> bool:
        return not self._checker.has_trained

    def _find_buffers(self, module: Module) -> None:
        """For a call of the model that may come before any step."""
        raise NotImplementedError

    def _number_steps(self) -> None:
        """A run that was resumed goes on counting from its optimizers' state."""
        if not self._is_numbered:
            # A wrapper such as Lookahead may show the state of the optimizer inside it.
            counts = {id(getattr(each, "state", each)): _steps_taken(each) for each in self.watched.optimizers}
            self.number_from(sum(counts.values()))

    def _context(self, step: Step) -> StepContext:
        checker, machine = self._checker, self.machine
        return StepContext(
            checker.ranks(trains=step.trains),
            checker.peaks,
            step.place or self._here(),
            machine.step,
            max(self._window.calls - (not step.error), 0),
            checker.collapse,
            list(checker.updates.values()),
            machine.options.dump,
        )

    def _check_update(self, step: Step, update: PendingUpdate) -> None:
        optimizer, checker = update.optimizer, self._checker
        if update.closure is not None:
            update.closure.keep_momenta(self.watched.models)
        if update.has_moved:
            checker.updates[id(optimizer)] = Update.of(optimizer, self._here(), self.machine.step)
        behind = optimizer if update.is_plain else None
        checker.check(step, trains=True, limits=self._spikes.limits(optimizer), behind=behind)

    def _weight_names(self, optimizer: Optimizer) -> set[str]:
        return set(self.watched.names_of(list(weights_of(optimizer))))

    def _count_gradients(self, optimizer: Optimizer, probe: Probe) -> StepCheck:
        own = self._weight_names(optimizer)
        found = {name: each for name, each in zip(*self.watched.trained()["gradient"], strict=True) if name in own}
        check = StepCheck(probe, {"gradient": (list(found), list(found.values()))}).finish()
        if check.bad:
            probe.silence()
        return check

    def _recheck(self, update: PendingUpdate, probe: Probe) -> list[Bad] | None:
        """The gradients that have gone bad since the check, or None if no rank has any that the update would apply.

        The program may have written to them through `data`, which leaves no mark, so they are read again.
        """
        if self.watched.engines:
            return None
        bad = self._count_gradients(update.optimizer, probe).bad
        return bad if self._would_apply(bad, update) else None

    def _refuse_unskipped_overflow(self, step: Step) -> None:
        """Make an overflow a fault if no loss scaler will skip this update, as when the loop bypasses `scaler.step`."""
        if step.verdict is Verdict.OVERFLOW and (update := step.update) is not None and not self.watched.engines:
            own = self._weight_names(update.optimizer)
            if self._would_apply([bad for bad in step.bad if bad.name in own], update):
                step.verdict = Verdict.FAULT

    def _would_apply(self, bad: Sequence[Bad], update: PendingUpdate) -> bool:
        ranks = self._checker.ranks(trains=True)
        # A fused optimizer that has `found_inf` was called by a loss scaler, and skips an overflow by itself.
        if not ranks.most(bool(bad)) or hasattr(update.optimizer, "found_inf"):
            return False
        return bool(ranks.most(not (update.leave_to_scaler and update.leave_to_scaler())))

    def _tell_fault(self, step: Step, report: Report, number: int, *, trains: bool = True) -> None:
        """Raise or skip. If any rank's weights could not be put back, always raise."""
        step.call.outcome.verdict = Verdict.FAULT
        if trains:
            self._outputs.end_step(Verdict.FAULT)
        if self._checker.ranks(trains=step.trains).most(step.is_harmed_for_good()):
            self._stop_for_harm(report, number)
        self.machine.fault(report, number, trains=trains)

    def _let_update_begin(self, optimizer: Optimizer) -> None:
        if not (self._window.overflowed or optimizer in self._measuring):
            self._measuring.add(optimizer)
            self._health.before_update(by_weight(optimizer), self.machine.step, self._here, self._checker.loss_scale)

    def _call_update_off(self, optimizer: Optimizer) -> None:
        if optimizer in self._measuring:
            self._measuring.discard(optimizer)
            self._health.cancel(by_weight(optimizer))

    def _close_window(self, optimizer: Optimizer) -> None:
        """The update has been made, or held back. Raises if its health shows that it harms the weights."""
        window, number = self._window, self.machine.step
        if self.machine.dropped:
            window.held.add(optimizer)
            self._call_update_off(optimizer)
        else:
            self._checker.updates[id(optimizer)] = Update.of(optimizer, self._here(), number)
            self._checker.weight_checks.updated(optimizer, self._checker.largest_gradient)
            if (scale := self._checker.loss_scale) is not None and window.overflowed:
                self._overflows.add(number, scale)
            elif scale is not None and window.calls:
                self._overflows.passed(scale)
        if optimizer in self._measuring:
            self._measuring.discard(optimizer)
            self._health.after_update(seen := by_weight(optimizer), self._checker.largest_gradient)
            release(seen)
            if (engine := deepspeed.engine_of(optimizer)) and (norm := engine.gradient_norm()) is not None:
                window.add_norm(norm, self._here())
            if (overflow := window.overflowed_norm(self._checker.largest_gradient)) is not None:
                self._health.clipped(overflow[0], number, lambda: overflow[1], self.watched.weights)
        self._calls.next_window(healthy=window.is_healthy)
        self._early_buffers.forget()
        self._evaluation = None
        verdict = Verdict.OVERFLOW if window.overflowed else Verdict.HEALTHY
        self._outputs.end_step(verdict, None if self.machine.dropped else optimizer)
        window.close()
        self._tell_health(raises=True)

    def _tell_health(self, *, raises: bool) -> None:
        news = self._health.news()
        if news.findings or news.warnings or news.figures:
            report = Report(findings=tuple(news.findings), warnings=tuple(news.warnings))
            self.machine.health(
                report,
                news.figures,
                self.machine.step if news.step is None else news.step,
                harmful=news.harmful and raises,
            )

    def _allow(self, step: Step) -> None:
        for bad in step.bad:
            if bad.kind in ("buffer", "result"):
                self.watched.allow(bad)

    def _stop_for_harm(self, report: Report, number: int) -> NoReturn:
        self._harm_reported = True
        self.machine.stop(report, number)

    def _may_undo_buffers(self) -> bool:
        """Before its update, a step that spoils a buffer can still be undone."""
        raise NotImplementedError

    def _harmed(self, *, optimizers: bool = True) -> list[Bad]:
        if not self._has_run:
            return []
        return harm.find(self.watched, self._checker, buffers=not self._may_undo_buffers(), optimizers=optimizers)

    def _raise_harm(self, harmed: list[Bad], ranks: Ranks, *, refused: bool) -> NoReturn:
        number = self.machine.step
        self._stop_for_harm(harm.report(harmed, self._checker, ranks, self._here(), number, refused=refused), number)

    def _finish(self, *, raises: bool) -> None:
        """No step follows that would find what the last update has done."""
        if not self._is_attached or os.getpid() != self._pid:
            return
        self._outputs.flush()
        if not self._checker.updates or self._harm_reported:
            return
        if harmed := harm.find_in_weights(self.watched, self._checker):
            last = list(self._checker.updates.values())[-1]
            report = harm.report(harmed, self._checker, Ranks(), last.place, last.step, refused=False)
            self._harm_reported = True
            (self.machine.stop if raises else self.machine.harmed_at_end)(report, last.step)
            return
        self._health.flush()
        self._tell_health(raises=raises)

    def finish_quietly(self) -> None:
        """For the end of the program or of the guard's life, where no error can be raised."""
        if not is_capturing():
            self._finish(raises=False)
        self.detach()

    def __del__(self) -> None:
        if not sys.is_finalizing() and self._is_attached:
            self.finish_quietly()

    def _here(self) -> Place:
        return self._places.at(sys._getframe(1), self._places.bottom)


def _current_outcome() -> Outcome | None:
    """None outside a guarded function."""
    return None if (call := current_call()) is None else call.outcome


def _steps_taken(optimizer: Optimizer) -> int:
    """Most keep the count for each weight, and some for each group. A weight may have missed some steps."""
    if (engine := deepspeed.engine_of(optimizer)) is not None:
        return engine.steps_taken()
    tables = (*optimizer.state.values(), *optimizer.param_groups)
    counts = [table["step"] for table in tables if isinstance(table, dict) and "step" in table]
    return max((int(count) for count in counts if isinstance(count, int | float) or _is_scalar(count)), default=0)


def _is_scalar(count: object) -> bool:
    return isinstance(count, Tensor) and count.numel() == 1


@atexit.register
def finish_all() -> None:
    for guard in list(_alive):
        guard.finish_quietly()
