"""The course of a guarded call: a check before each update, and what follows from its verdict."""

from __future__ import annotations

import re
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tensorsan._frontends.torch.call_sites import Places
from tensorsan._frontends.torch.private import uncompiled
from tensorsan._guard.skips import Skips
from tensorsan._guard.torch import harm, hooks, private, replayability, saves
from tensorsan._guard.torch.call import AbortStep, Call, current_call
from tensorsan._guard.torch.counters import Counters
from tensorsan._guard.torch.diagnose import StepContext, diagnose
from tensorsan._guard.torch.findings import Update
from tensorsan._guard.torch.probe import Probe
from tensorsan._guard.torch.ranks import Ranks
from tensorsan._guard.torch.references import reachable
from tensorsan._guard.torch.snapshot import BufferCopy, RandomState, generators_in
from tensorsan._guard.torch.step import Step
from tensorsan._guard.torch.step_check import Bad, Verdict
from tensorsan._guard.torch.verdict import StepChecker
from tensorsan._guard.torch.watched import Watched
from tensorsan._guard.torch.window import Window
from tensorsan._render import plain_text
from tensorsan._report import NumericsError

_ABOUT_NON_FINITE = re.compile(r"\b(nan|inf|non-finite|not finite|between 0 and 1)\b", re.IGNORECASE)


class _Own(threading.local):
    """Threads may serve requests side by side."""

    def __init__(self) -> None:
        self.probe = Probe()
        self.copies = BufferCopy(), BufferCopy()
        self.step: Step | None = None
        self.resumed: Callable[[], object] | None = None


class Guard:
    def __init__(
        self,
        models: Sequence[Module],
        optimizers: Sequence[Optimizer],
        *,
        scaler: Any,
        on_fault: str,
        max_skips: int,
        dump: Path | None,
    ) -> None:
        inner = [hooks.innermost(optimizer) for optimizer in optimizers]
        self.window = Window()
        self._watched = Watched(models, inner)
        self._checker = StepChecker(self._watched, self.window)
        # Evaluation between two updates is to neither break nor lengthen their run of skips.
        self._skipped_updates, self._skipped_calls = Skips(on_fault, max_skips), Skips(on_fault, max_skips)
        self._dump = dump
        self._own = _Own()
        self._places = Places()
        self._has_run = False
        self._harm_reported = False
        self._generators: weakref.WeakKeyDictionary[Any, tuple[list[object], bool]] = weakref.WeakKeyDictionary()
        hooks.listen(self, inner, scaler)
        saves.listen(self)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run one step. Returns None if it was skipped."""
        if (outer := current_call()) is not None and (outer.replay or outer.listener is self):
            return function(*args, **kwargs)
        step = self._begin(function, args, kwargs)
        try:
            step.call.run(function, args, kwargs, self._watched.models)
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

    @private.never_traced
    def check_state(self, *, all_ranks: bool, saving: bool, optimizers: bool) -> None:
        """Raise if a checkpoint would now hold harmed values, which a step finds only after the save.

        `all_ranks` says that every rank is sure to make this call. With a sharded model, every rank must.
        """
        ranks, harmed = self._checker.ranks(trains=all_ranks), self._harmed(optimizers=optimizers)
        if ranks.most(bool(harmed)):
            self._raise_harm(harmed, ranks, refused=saving)

    def check_saved(self, tensors: Sequence[Tensor], *, refused: bool) -> None:
        # Once the program has been told, it may save a copy of the harmed weights, to study them.
        if harm.is_among(harmed := self._harmed(), tensors, copies_too=not self._harm_reported):
            self._raise_harm(harmed, Ranks(), refused=refused)

    def take_over(self, older: Guard) -> None:
        """A trainer that trains again gets a new guard, and its model may still be harmed."""
        self._watched.take_over(older._watched)
        self._checker.updates.update(older._checker.updates)

    def watches(self, model: Module) -> bool:
        return self._watched.has_weights_of(model)

    def begin_update(self, optimizer: Optimizer, *, plain: bool) -> bool:
        step, window = self._own.step, self.window
        if step is None:
            if self._has_run and not self._checker.has_trained:
                self._checker.warn_blind()
            return not (window.dropped and window.holds(optimizer))
        if window.dropped:
            window.close()
            raise AbortStep
        call = step.call
        if self._own.resumed is not None:
            self._own.resumed()
            self._own.resumed = None
        if call.passes != step.passes_seen:
            window.calls += not call.updating
            step.mid_update = call.updating
            self._checker.check(step, trains=True, behind=optimizer if plain else None)
        self._abort_if_bad(step)
        call.updating = True
        return True

    def end_update(self, optimizer: Optimizer) -> None:
        step, window = self._own.step, self.window
        if step is not None:
            self._checker.finish(step)
            self._abort_if_bad(step)
            step.call.updating = False
            step.call.updates += 1
        if window.dropped:
            window.held.add(optimizer)
        else:
            self._checker.updates[optimizer] = Update(optimizer, self._here(), window.step)
            if step is None:
                self._skipped_updates.in_a_row = 0
        window.close()

    def give_way(self) -> None:
        self.window.forget_drop()

    @uncompiled
    def _begin(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Step:
        own, window, watched = self._own, self.window, self._watched
        watched.refresh(own.probe)
        window.enter()
        call = Call(self)
        buffers = own.copies[window.calls > 0]
        generators = self._generators_of(function, args, kwargs)
        own.step = Step(
            function, args, kwargs, call=call, watched=watched, probe=own.probe, buffers=buffers, generators=generators
        )
        if not window.calls:
            window.buffers = buffers
        return own.step

    @uncompiled
    def _end(self, step: Step) -> None:
        self._own.step, self._has_run = None, True
        if step.call.stray:
            self._checker.warn_stray(step.call.stray)
        if self._checker.abandon():
            step.probe.silence()

    @uncompiled
    def _suspects(self, step: Step, error: Exception) -> bool:
        """An op or an assertion may refuse a NaN before any check. One rank alone cannot replay, though."""
        judged = error.report.findings if isinstance(error, NumericsError) else ()
        if any(each.symptom.kind != "check" for each in judged) or self._checker.ranks(trains=True).size > 1:
            return False
        if _ABOUT_NON_FINITE.search(str(error)) and "CUDA error" not in str(error):
            step.error, step.verdict, step.trains = error, Verdict.FAULT, bool(self._watched.optimizers)
        return step.error is not None

    @uncompiled
    def _conclude(self, step: Step) -> Any:
        call, window = step.call, self.window
        if call.finished and call.passes != step.passes_seen:
            if not call.fills_gradients and call.passes and not self._watched.has_gradients():
                call.passes = 0  # inference that differentiates, as for forces or guidance
            window.calls += bool(call.passes and self._watched.optimizers)
            if not (window.dropped and call.passes):
                self._checker.check(step, trains=bool(call.passes))
        if step.verdict > Verdict.OVERFLOW:
            return self._diagnose(step)
        if window.dropped and (call.passes or not call.finished):
            self._undo_window(step)
        elif call.updates:
            self._skipped_updates.in_a_row = 0
        else:
            self._skipped_calls.in_a_row = 0
            window.step += not self._watched.optimizers
        return call.result

    @private.never_traced
    def _diagnose(self, step: Step) -> Any:
        call, window, checker, watched = step.call, self.window, self._checker, self._watched
        random, buffers = RandomState(step.generators), BufferCopy()
        # Gradients are as large as the model, and are kept only if the step may yet go on with them.
        gradients = watched.gradients() if step.verdict is Verdict.DOUBT or step.error else None
        buffers.take(watched.slots)
        ranks = checker.ranks(trains=step.trains)
        earlier = max(window.calls - (not step.error), 0)
        context = StepContext(
            ranks,
            checker.peaks,
            step.place or self._here(),
            window.step,
            earlier,
            checker.collapse,
            list(checker.updates.values()),
            self._dump,
        )
        counters = Counters(step.function, step.batch, watched.optimizers)
        try:
            with saves.unchecked():
                report = diagnose(step, context)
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
            self._allow(step)
            return call.result
        skips = self._drop(step)
        if step.verdict is Verdict.HARMED or step.mid_update:
            self._harm_reported = True
            raise NumericsError(plain_text(report), report)
        skips.skip_or_raise(report, context.number)
        return None

    def _harmed(self, *, optimizers: bool = True) -> list[Bad]:
        if not self._has_run:
            return []
        # Before its update, a step that spoils a buffer can still be undone.
        step = self._own.step
        buffers = step is None or step.call.updates > 0
        return harm.find(self._watched, self._checker, buffers=buffers, optimizers=optimizers)

    def _raise_harm(self, harmed: list[Bad], ranks: Ranks, *, refused: bool) -> NoReturn:
        self._harm_reported = True
        report = harm.report(harmed, self._checker, ranks, self._here(), self.window.step, refused=refused)
        raise NumericsError(plain_text(report), report)

    def _drop(self, step: Step) -> Skips:
        """Undo a bad call. Returns the count that it adds to."""
        if step.trains and self._watched.optimizers:
            self.window.drop(call_failed=bool(step.error and not step.call.updates))
            self._undo_window(step)
            return self._skipped_updates
        step.buffers.restore()
        step.tidy()
        self.window.step += not self._watched.optimizers
        return self._skipped_calls

    def _resume(self, step: Step, gradients: list[Any], counters: Counters) -> Any:
        """The step was cut short for a mask. It runs once more, and makes the update as its first run would have."""
        self._allow(step)
        step.rewind()
        # Or a step that updates at every nth call would pass its update by.
        counters.wind_back()
        self.window.calls -= 1

        def take_up_first_run() -> None:
            self._watched.set_gradients(gradients)
            counters.restore()

        self._own.resumed = take_up_first_run
        try:
            result = self.call(step.function, step.args, step.kwargs)
            if self._own.resumed is not None and not self.window.dropped:
                take_up_first_run()  # it passed the update by after all, so the next one gets these gradients
            return result
        finally:
            self._own.resumed = None

    def _allow(self, step: Step) -> None:
        for bad in step.bad:
            if bad.kind in ("buffer", "result"):
                self._watched.allow(bad)

    def _undo_window(self, step: Step) -> None:
        step.trains = True
        step.tidy()
        (self.window.buffers or step.buffers).restore()
        if not (step.call.finished or step.error):  # it was cut short at the window's update
            self.window.forget_drop()

    def _abort_if_bad(self, step: Step) -> None:
        if step.verdict > Verdict.OVERFLOW:
            step.place = self._here()
            raise AbortStep

    def _here(self) -> Any:
        return self._places.at(sys._getframe(1), self._places.bottom)

    def _generators_of(self, function: Any, args: Any, kwargs: Any) -> list[object]:
        """Those that the function names are sought once; finding them takes longer than a step's check."""
        key = getattr(function, "__code__", None) or type(function)
        if key not in self._generators:
            batch = replayability.batch_of(function, args, kwargs)
            self._generators[key] = generators_in(reachable(function, batch)), bool(generators_in(batch))
        named, is_given_one = self._generators[key]
        return named + generators_in(replayability.batch_of(function, args, kwargs)) if is_given_one else named


uncompiled(Guard.call, callees_too=False)
