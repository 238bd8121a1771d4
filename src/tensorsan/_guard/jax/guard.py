"""`ts.guard` on a JAX step: one pass over its results, and a replay on the tape when they are not finite."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tensorsan._errors import TensorsanError
from tensorsan._frontends.jax import private
from tensorsan._frontends.jax.arrays import value_of
from tensorsan._frontends.jax.leaves import floats_in
from tensorsan._guard.dumps import write_dump
from tensorsan._guard.jax import replay, step_check
from tensorsan._guard.jax.call import BadLeaves, Step, StepCall
from tensorsan._guard.jax.claims import COMPILED, JITTED, is_jaxs
from tensorsan._guard.jax.donation import Donations
from tensorsan._guard.jax.dump import save_arguments
from tensorsan._guard.jax.health import UpdateHealth, has_constant_rate
from tensorsan._guard.jax.layout import Layout, Leaves, layout_of
from tensorsan._guard.jax.program import is_traceable, program_of
from tensorsan._guard.jax.snapshot import Snapshot
from tensorsan._guard.jax.spikes import LossSpikes
from tensorsan._guard.jax.stalls import Stalls
from tensorsan._guard.jax.step_count import restored_step
from tensorsan._guard.machine import Event, Machine
from tensorsan._guard.options import Options
from tensorsan._log import log
from tensorsan._render import printable
from tensorsan._report import Note, Report
from tensorsan._trace.values import NAN

_MOST_PATTERNS = 1024
_MOST_LAYOUTS = 64
_PASSES = "Step %d passes, though %s is not finite: the program wrote those values, or was given them"
_LOGGED = "Step %d passes, though it has put a NaN in %s. The guard says this once."
_HIDDEN_SCORES = (
    "The guarded step returns only what an argmax, a top_k or a sort has chosen, so the guard cannot see a NaN in the "
    "scores. Return the scores or their maximum too, or give them to ts.check."
)
_INSIDE_JIT = "a guard needs real arrays: put @ts.guard() above @jax.jit, and not inside it"
_LOST = Note("the step deleted an argument of which there is no copy, so it cannot be skipped")


def guarded(step: Callable[..., Any], options: Options) -> JaxGuard:
    return JaxGuard(step, Machine(options))


class JaxGuard:
    def __init__(self, step: Callable[..., Any], machine: Machine, *, is_pure: bool = False) -> None:
        self._machine = machine
        # Without its donation a step leaves the old state intact, so nothing has to be copied.
        keeping = private.without_donation(step) if isinstance(step, JITTED) else None
        self._given, self._step = step, Step(keeping or step, is_pure=is_pure or isinstance(step, COMPILED))
        self._donations = None if keeping else Donations()
        self._has_begun, self._is_compiled = False, is_traceable(type(step))
        self._has_logged_nan = self._has_hidden_scores = False
        self._layouts: dict[Any, Layout] = {}
        self._deliberate: dict[replay.BadPattern, bool] = {}
        """Whether each pattern that has passed may pass again without a replay."""
        self._stalls, self._health = Stalls(), UpdateHealth(machine)
        self._spikes = LossSpikes(machine) if machine.options.spikes else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if private.is_tracing():
            raise TensorsanError(_INSIDE_JIT)
        call = self._begin(args, kwargs)
        alive = self._donations.before(call) if self._donations else {}
        call.returned(self._step.function(*args, **kwargs))
        if self._donations:
            self._donations.after(call, alive)
        return self._checked(call)

    def beside(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[Any, bool], Any]:
        """For a call that is given no JAX array, and runs under PyTorch's guard: a check to apply to its result.

        The check is also told whether the step is known to compute with JAX, so that its NumPy results may be JAX's.
        """
        call, donations = self._begin(args, kwargs, is_jaxs=False), self._donations or Donations()
        alive = donations.before(call)

        def check(result: Any, uses_jax: bool) -> Any:
            self._step.may_be_jaxs = uses_jax
            call.returned(result)
            donations.after(call, alive)
            if not call.in_place() and not any(uses_jax or is_jaxs(leaf) for _, leaf in floats_in(result, "")):
                return result
            if private.is_tracing():
                raise TensorsanError(_INSIDE_JIT)
            return self._checked(call)

        return check

    def _begin(self, args: Sequence[Any], kwargs: Mapping[str, Any], *, is_jaxs: bool = True) -> StepCall:
        """The guard cannot see inside a call, so each is one whole step."""
        machine = self._machine
        if not self._has_begun:
            self._has_begun = True
            found = Snapshot(self._step.roots(args, kwargs), into_compiled=True)
            given = Snapshot(self._step.roots(args, kwargs, closure=not self._step.is_pure))
            self._step.refs = {path: ref for path, ref in found.refs.items() if path not in given.refs}
            self._health.has_constant_rate = has_constant_rate(given.objects)
            if machine.options.first_step is None:
                machine.step = machine.step or restored_step(given.objects)
        machine.on(Event.UPDATE)
        return StepCall(self._step, args, kwargs, machine.step - 1, is_jaxs=is_jaxs)

    def _checked(self, call: StepCall) -> Any:
        """The result, or None for a step that is skipped. All before the answer overlaps the step's own work."""
        before, after = call.sides()
        layout, old, new = self._layout(call, before, after), before.leaves, after.leaves
        loss = new[layout.loss.index] if layout.loss and not getattr(new[layout.loss.index], "shape", ()) else None
        probes = [] if call.lost else [(old[i], new[j]) for i, j in layout.probes]
        wait = step_check.queue([new[j] for j in layout.arrays], probes, loss)
        others = floats_in([new[j] for j in layout.others], "") if layout.others else ()
        if not others and len(layout.others) == len(new):
            raise TensorsanError("the guarded step returned no array, so there is nothing to check; return its loss")
        judge_health = None if call.lost else self._health.sample(layout, old, new, call.number)
        answer = wait()
        is_suspect = answer.is_suspect or not all(value_of(leaf).finite for _, leaf in others)
        if is_suspect and self._is_fault(call, layout, call.bad_leaves()):
            return None
        if answer.may_have_stalled and step_check.has_stalled([(old[i], new[j]) for i, j in layout.updates]):
            if self._is_lost_update(call, layout):
                return None
        elif probes:
            self._stalls.moved()
        if answer.loss is not None and self._is_skipped_spike(call, layout, self._loss_of(call, answer.loss)):
            return None
        self._machine.passed()
        if not self._has_logged_nan and (paths := call.logged_nans()):
            self._has_logged_nan = True
            log.warning(_LOGGED, call.number, printable(", ".join(paths)))
        if judge_health:
            self._judge_health(call, judge_health)
        for index in layout.donated if self._step.function is not self._given else ():
            old[index].delete()
        return call.result

    def _loss_of(self, call: StepCall, returned: float) -> float:
        return returned

    def _layout(self, call: StepCall, before: Leaves, after: Leaves) -> Layout:
        # A flag may be a static argument that selects another program.
        has_flags = self._is_compiled and not {bool, str}.isdisjoint(call.types)
        flags = [leaf for leaf in call.leaves if type(leaf) in (bool, str)] if has_flags else ()
        key = call.structure, call.types, tuple(flags), after.structure, tuple(map(type, after.leaves)), after.in_place
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) == _MOST_LAYOUTS:
                self._layouts.clear()
            program = None if call.lost else program_of(self._given, call.args, call.kwargs)
            if program and program.hides_scores and not self._has_hidden_scores:
                self._has_hidden_scores = True
                log.warning(_HIDDEN_SCORES)
            layout = self._layouts[key] = layout_of(self._step.name_of, self._step.aliases, before, after, program)
        return layout

    def _is_fault(self, call: StepCall, layout: Layout, bad: BadLeaves) -> bool:
        """Raises, unless the step is to be skipped or its values are deliberate."""
        if not bad or self._deliberate.get(pattern := replay.pattern_of(bad)):
            return False
        call.undo()
        report = replay.explain(call, bad)
        if report.findings:
            self._fault(call, report)
            return True
        call.redo()
        nans = {path for path, value in bad.items() if value.kinds & NAN}
        if pattern not in self._deliberate and len(self._deliberate) < _MOST_PATTERNS:
            # Next time an accident may put a NaN in the same place, unless nothing is computed there.
            self._deliberate[pattern] = nans <= layout.fixed
            if report.warnings or nans:
                log.warning(_PASSES, call.number, printable(", ".join(bad)))
        return False

    def _is_lost_update(self, call: StepCall, layout: Layout) -> bool:
        """For a step that has stalled. Raises if an overflow did that, unless the step is to be skipped."""
        report = None
        # Each host has judged its own shards, so the others may not join a replay.
        if was_replayed := bool(layout.has_norm) and self._stalls.is_worth_a_replay and jax.process_count() == 1:
            call.undo()
            report = replay.explain_stall(call)
            if replay.has_overflowing_norm(report):
                self._fault(call, report)
                return True
            call.redo()
        note = self._stalls.stalled(call.number, was_replayed=was_replayed, may_clip=layout.has_norm is not False)
        for each in report, note:
            if each and layout.trains and (each is note or each.findings):
                self._machine.health(each, {}, call.number, harmful=False)
        return False

    def _is_skipped_spike(self, call: StepCall, layout: Layout, loss: float) -> bool:
        can_skip = bool(layout.loss and layout.loss.is_certain) and not call.lost
        if self._spikes is None or (spike := self._spikes.judge(call.number, loss, can_skip=can_skip)) is None:
            return False
        if spike.is_skipped:
            call.undo()
        report = self._dumped(call, spike.report) if spike.is_skipped else spike.report
        self._machine.spike(report, call.number, skipped=spike.is_skipped)
        return spike.is_skipped

    def _judge_health(self, call: StepCall, judge: Callable[[], None]) -> None:
        """An update that harms the weights raises, and is undone."""
        try:
            judge()
        except BaseException:
            call.undo()
            raise

    def _fault(self, call: StepCall, report: Report) -> None:
        """The step has been undone, as far as it can be."""
        if call.lost:
            report = dataclasses.replace(report, warnings=(_LOST, *report.warnings))
            self._machine.stop(self._dumped(call, report), call.number)
        self._machine.fault(self._dumped(call, report), call.number)

    def _dumped(self, call: StepCall, report: Report) -> Report:
        if (folder := self._machine.options.dump) is None:
            return report
        return write_dump(folder, report, call.number, "jax", functools.partial(save_arguments, call))
