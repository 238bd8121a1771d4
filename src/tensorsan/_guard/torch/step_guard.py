"""The guard for a step function: a bad call is cut short at its update, replayed whole, and undone."""

from __future__ import annotations

import dis
import functools
import re
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from tensorsan._frontends.torch.private import is_capturing, uncompiled
from tensorsan._guard.options import Options
from tensorsan._guard.torch import findings, private, replayability, saves
from tensorsan._guard.torch.call import AbortStep, Call, current_call
from tensorsan._guard.torch.counters import Counters
from tensorsan._guard.torch.diagnose import diagnose
from tensorsan._guard.torch.guard import Guard
from tensorsan._guard.torch.model_calls import ModelCall
from tensorsan._guard.torch.outputs import Reading
from tensorsan._guard.torch.pending_update import PendingUpdate
from tensorsan._guard.torch.probe import Probe
from tensorsan._guard.torch.references import reachable
from tensorsan._guard.torch.replay import Outcome, Replay
from tensorsan._guard.torch.snapshot import BufferCopy, RandomState, generators_in
from tensorsan._guard.torch.step import FunctionStep, Step
from tensorsan._guard.torch.step_check import Bad, Verdict
from tensorsan._guard.torch.watched import Watched
from tensorsan._log import log
from tensorsan._report import Finding, NumericsError, Report
from tensorsan._trace.frames import OWN_CODE

_ABOUT_NON_FINITE = re.compile(r"\b(nan|inf|non-finite|not finite|between 0 and 1)\b", re.IGNORECASE)
_PUT_OFF = (
    "The guard ran step %d again for a new mask, and this time the function made no update. The gradients go into the "
    "next one. Keep the function's count of calls in a plain integer, which the guard can rewind."
)


class _Own(threading.local):
    """Threads may serve requests side by side."""

    def __init__(self) -> None:
        self.probe = Probe()
        self.copies = BufferCopy(), BufferCopy()
        self.step: FunctionStep | None = None
        self.resumed: Callable[[], object] | None = None


class StepGuard(Guard):
    def __init__(self, watched: Watched, scaler: Any, options: Options) -> None:
        self._parts = watched.models, watched.optimizers
        """`watched` does not keep them alive."""
        self.rechecks = True
        """Whether the program's own code may change the gradients between the function's return and the update."""
        self.always_updates = False
        """Whether the loop is known to ask for a window's update even after a skip, as a trainer does."""
        self._own = _Own()
        self._generators: weakref.WeakKeyDictionary[Any, tuple[list[object], bool]] = weakref.WeakKeyDictionary()
        super().__init__(watched, scaler, options)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run one step. Returns None if it was skipped."""
        if (outer := current_call()) is not None and (outer.replay or outer.listener == self):
            return function(*args, **kwargs)
        step = self._begin(function, args, kwargs)
        try:
            try:
                step.call.run(function, args, kwargs)
            except Exception as error:
                if not self._suspects(step, error):
                    raise
            finally:
                self._end(step)
            try:
                return self._conclude(step)
            except NumericsError as error:
                if error is not step.error:
                    error.__traceback__ = None  # the frames of the diagnosis would only push the finding off the screen
                raise
        finally:
            self._tell_outputs(step)

    def model_called(self, module: Module, args: Any, kwargs: Any) -> ModelCall | None:
        """The calls are kept only to explain a spike, since a fault replays the whole function."""
        if not (self.machine.options.spikes and self._parts[1] and torch.is_grad_enabled()) or self.machine.dropped:
            return None
        return self._calls.add(module, args, kwargs, self._here(), lambda: False)

    def begin_reading(self, module: Module) -> Reading | None:
        reading = super().begin_reading(module)
        if reading is not None and module.training and current_call() is None and self.watched.optimizers:
            self._early_buffers.take()  # or each later step would begin from what this call may spoil
        return reading

    def begin_update(self, update: PendingUpdate) -> bool:
        step, window, optimizer = self._own.step, self._window, update.optimizer
        if step is None:
            return self._begin_later_update(update)
        step.update = update
        window.resume_drop(in_function=True)
        if self.machine.dropped:
            window.add_call()
            window.close()
            raise AbortStep
        call = step.call
        if self._own.resumed is not None:
            self._own.resumed()
            self._own.resumed = None
        if call.passes != step.passes_seen or self._recheck(update, step.probe) is not None:
            if not call.updating:
                window.add_call()
            self._check_update(step, update)
        if not self._checker.is_pending:
            self._abort_if_bad(step, optimizer)
        call.updating = True
        self._let_update_begin(optimizer)
        return True

    def end_update(self, optimizer: Optimizer) -> None:
        if (step := self._own.step) is not None:
            if self._checker.is_pending:
                was_called_off = self._checker.finish(step)
                self._abort_if_bad(step, optimizer)
                if was_called_off:
                    private.step_without_hooks(optimizer)
            step.call.updating, step.update = False, None
            step.call.updates += 1
        elif not self.machine.dropped:
            self.machine.passed()
        self._close_window(optimizer)

    def _begin_later_update(self, update: PendingUpdate) -> bool:
        """The function has returned, and its gradients were checked then."""
        optimizer, number = update.optimizer, self.machine.step
        if self._has_run and not self._checker.has_trained:
            self._checker.warn_blind()
        if self._window.resume_drop(in_function=False):
            self._undo_after_return()
        if self._window.holds(optimizer):
            return False
        if self._checker.has_trained and self.rechecks and (bad := self._recheck(update, self._own.probe)) is not None:
            report = self._report_after_return(bad)
            self._drop_after_return()
            self.machine.fault(report, number)
            return False
        if (spike := self._spikes.review(optimizer, self._here)) is not None:
            self._drop_after_return()
            self.machine.spike(spike, number, skipped=True)
            return False
        if self._checker.has_trained:
            self._let_update_begin(optimizer)
        return True

    def _report_after_return(self, bad: list[Bad]) -> Report:
        def explain(blank: Finding) -> Outcome:
            return Outcome((findings.explained(blank, "after_return" if bad else "elsewhere"),))

        step = Step(Call(self), self.watched, self._own.probe)
        step.trains, step.verdict, step.bad = True, Verdict.FAULT, bad
        with saves.unchecked():
            report = diagnose(step, self._context(step), explain)
        assert report is not None
        return report

    def _drop_after_return(self) -> None:
        self._window.drop(call_failed=False)
        self._undo_after_return()

    def _undo_after_return(self) -> None:
        self.watched.drop_gradients()
        if self._window.buffers is not None:
            self._window.buffers.restore()

    @uncompiled
    def _begin(self, function: Callable[..., Any], args: Any, kwargs: Any) -> FunctionStep:
        own, window, watched = self._own, self._window, self.watched
        watched.refresh(own.probe)
        self._number_steps()
        self._mend_buffers()
        window.enter()
        if not window.calls:
            self._calls.next_window(healthy=False)
        call = Call(self)
        buffers = own.copies[window.calls > 0]
        generators = [*self._generators_of(function, args, kwargs), *watched.engines]
        own.step = FunctionStep(
            function, args, kwargs, call=call, watched=watched, probe=own.probe, buffers=buffers, generators=generators
        )
        if not window.calls:
            window.buffers = buffers
        return own.step

    @uncompiled
    def _end(self, step: FunctionStep) -> None:
        self._own.step, self._has_run = None, True
        if step.call.stray:
            self._checker.warn_stray(step.call.stray)
        if self._checker.abandon():
            step.probe.silence()

    @uncompiled
    def _tell_outputs(self, step: FunctionStep) -> None:
        """A training call's counts have come in with its check, or will with the next."""
        if step.call.outcome.verdict is None:
            step.call.outcome.verdict = Verdict.OVERFLOW if step.verdict is Verdict.OVERFLOW else Verdict.HEALTHY
        if not is_capturing():
            self._outputs.tell(wait=not step.call.passes)

    @uncompiled
    def _suspects(self, step: FunctionStep, error: Exception) -> bool:
        """An op or an assertion may refuse a NaN before any check. One rank alone cannot replay, though."""
        judged = error.report.findings if isinstance(error, NumericsError) else ()
        if any(each.symptom.kind != "check" for each in judged) or self._checker.ranks(trains=True).size > 1:
            return False
        if _ABOUT_NON_FINITE.search(str(error)) and "CUDA error" not in str(error):
            step.error, step.verdict, step.trains = error, Verdict.FAULT, bool(self.watched.optimizers)
        return step.error is not None

    @uncompiled
    def _conclude(self, step: FunctionStep) -> Any:
        call, window = step.call, self._window
        if call.finished and call.passes != step.passes_seen:
            if not call.fills_gradients and call.passes and not self.watched.has_gradients():
                call.passes = 0  # inference that differentiates, as for forces or guidance
            if call.passes and self.watched.optimizers:
                window.add_call()
            if not (self.machine.dropped and call.passes):
                self._checker.check(step, trains=bool(call.passes), limits=self._spikes.limits(None))
        if call.passes:
            self._calls.differentiated()
        if step.verdict > Verdict.OVERFLOW:
            return self._diagnose(step)
        if step.spike is not None:
            number = self.machine.step
            self._drop(step)
            self.machine.spike(step.spike, number, skipped=True)
        elif self.machine.dropped and (call.passes or not call.finished):
            self._undo_window(step)
        else:
            self.machine.passed(trains=bool(call.updates))
            self.machine.step += not (call.updates or self.watched.optimizers)
        return call.result

    @private.never_traced
    def _diagnose(self, step: FunctionStep) -> Any:
        call, checker, watched = step.call, self._checker, self.watched
        random, buffers = RandomState(step.generators), BufferCopy()
        # Gradients are as large as the model, and are kept only if the step may yet go on with them.
        gradients = watched.gradients() if step.verdict is Verdict.DOUBT or step.error else None
        buffers.take(watched.slots)
        context = self._context(step)
        number = context.number if watched.optimizers else None
        replay = Replay(step, context.ranks, context.peaks, number, context.earlier_calls)
        counters = Counters(step.function, step.batch, watched.optimizers)
        try:
            with saves.unchecked():
                report = diagnose(step, context, functools.partial(replay.run, keep_calls=context.dump is not None))
        except BaseException:
            # After Ctrl-C a program often saves a checkpoint.
            self._drop(step)
            raise
        finally:
            counters.restore()
        if report is None and not (call.finished or step.error):
            return self._resume(step, gradients or [], counters)
        # A skipped step has used up its random numbers: they may be what made it fail.
        random.restore()
        if report is None:
            buffers.restore()
            if gradients is not None:
                watched.set_gradients(gradients)
            if step.error:
                raise step.error
            if step.undecided:
                checker.warn_undecided(step.undecided)
            if step.undecided or checker.warn_passed(step.bad):
                call.outcome.verdict = Verdict.DOUBT
            self._allow(step)
            watched.nan_from_the_start = []
            return call.result
        trains = self._drop(step)
        if trains and not self.always_updates:
            shows_skip = not (call.finished and call.result is None) and _caller_takes_result()
            self._window.may_be_left = shows_skip or not self.machine.may_skip
        self._tell_fault(step, report, context.number, trains=trains)
        return None

    def _find_buffers(self, module: Module) -> None:
        if not self._has_run:
            self.watched.refresh(self._own.probe)

    def _may_undo_buffers(self) -> bool:
        return self._own.step is not None and not self._own.step.call.updates

    def _drop(self, step: FunctionStep) -> bool:
        """Undo a bad call. Returns whether it was to train."""
        step.undo_update()
        if step.trains and self.watched.optimizers:
            self._window.drop(call_failed=bool(step.error and not step.call.updates))
            self._undo_window(step)
            return True
        step.buffers.restore()
        step.tidy()
        self.machine.step += not self.watched.optimizers
        return False

    def _resume(self, step: FunctionStep, gradients: list[Any], counters: Counters) -> Any:
        """The step was cut short for a mask. It runs once more, and makes the update as its first run would have."""
        self._allow(step)
        step.undo_update()
        step.rewind()
        # Or a step that updates at every nth call would pass its update by.
        counters.wind_back()
        self._window.calls -= 1

        def take_up_first_run() -> None:
            self.watched.set_gradients(gradients)
            counters.restore()

        self._own.resumed = take_up_first_run
        try:
            result = self.call(step.function, step.args, step.kwargs)
            if self._own.resumed is not None and not self.machine.dropped:
                take_up_first_run()  # it passed the update by after all, so the next one gets these gradients
                log.warning(_PUT_OFF, self.machine.step)
            return result
        finally:
            self._own.resumed = None

    def _undo_window(self, step: FunctionStep) -> None:
        step.trains = True
        step.tidy()
        (self._window.buffers or step.buffers).restore()
        self._early_buffers.mend()
        if not (step.call.finished or step.error):  # it was cut short at the window's update
            self._window.forget_drop()

    def _abort_if_bad(self, step: FunctionStep, optimizer: Optimizer) -> None:
        self._refuse_unskipped_overflow(step)
        if step.verdict <= Verdict.OVERFLOW:
            step.spike = self._spikes.review(optimizer, self._here, step)
        if step.verdict > Verdict.OVERFLOW or step.spike is not None:
            step.place = self._here()
            self._call_update_off(optimizer)
            raise AbortStep

    def _generators_of(self, function: Any, args: Any, kwargs: Any) -> list[object]:
        """Those that the function names are sought once; finding them takes longer than a step's check."""
        key = getattr(function, "__code__", None) or type(function)
        if key not in self._generators:
            batch = replayability.batch_of(function, args, kwargs)
            self._generators[key] = generators_in(reachable(function, batch)), bool(generators_in(batch))
        named, is_given_one = self._generators[key]
        return named + generators_in(replayability.batch_of(function, args, kwargs)) if is_given_one else named


def _caller_takes_result() -> bool:
    """Whether the program's call of the guarded function is more than a statement by itself."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code is not StepGuard.call.__code__:
        frame = frame.f_back
    while frame.f_back is not None and frame.f_code.co_filename.startswith(OWN_CODE):
        frame = frame.f_back
    following = (each.opname for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return next(following, None) != "POP_TOP"


uncompiled(StepGuard.call, callees_too=False)
