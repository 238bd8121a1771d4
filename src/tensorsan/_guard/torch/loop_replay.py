"""Finds the origin of a loop's fault: by replaying the model's own calls, or from a trace of the steps that follow."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorsan._analyses.peaks import Peaks
from tensorsan._frontends.torch.leaves import leaves
from tensorsan._frontends.torch.storages import FIRST_USE
from tensorsan._guard.torch import findings, parallel
from tensorsan._guard.torch.diagnose import StepContext
from tensorsan._guard.torch.model_calls import ModelCall, ModelCalls, roots_of
from tensorsan._guard.torch.probe import is_plain
from tensorsan._guard.torch.replay import STOPPING, Outcome, tracing
from tensorsan._guard.torch.snapshot import BufferCopy
from tensorsan._guard.torch.step import Step
from tensorsan._guard.torch.step_check import StepCheck, Verdict
from tensorsan._render import phrases
from tensorsan._report import Finding
from tensorsan._report.collectives import is_from_another_rank
from tensorsan._trace.options import TraceOptions
from tensorsan._trace.places import Place, line_of
from tensorsan._tracers.torch import Tracer
from tensorsan._views.pytrees import Leaves

STEPS_TRACED = 1000
_NEXT_TIME = (
    f"Look at those lines. The next {STEPS_TRACED:,} steps are traced, so another such fault will have its line."
)
_GUESSED = "the gradient at the model's output was too large to keep, so the replay's backward pass used another"
_ON_THE_WAY = "choice", "cast"
_T = TypeVar("_T")


class LoopReplay:
    def __init__(self, calls: ModelCalls, *, follows: bool) -> None:
        """`follows` says that the run goes on after a fault."""
        self._calls, self._follows = calls, follows
        self._tracer: Tracer | None = None
        self._thread = 0
        self._steps_to_trace = 0
        self._last_update: Place | None = None

    def of(self, step: Step, context: StepContext, buffers: BufferCopy, update: Place) -> Callable[[Finding], Outcome]:
        """What explains this step. It takes a finding that has only the symptom."""
        traced = self._from_trace(step, context)

        def explain(blank: Finding) -> Outcome:
            if context.ranks.most(bool(traced.findings)):
                return traced if traced.findings else Outcome((findings.explained(blank, "elsewhere"),))
            now = BufferCopy()
            now.take(step.watched.slots)
            try:
                buffers.restore()
                return self._replay(step, context, blank, update)
            finally:
                now.restore()

        return explain

    def after_update(self, number: int, peaks: Peaks, place: Place) -> None:
        self._last_update = place
        if not self._steps_to_trace:
            self.stop_tracing()
            return
        self._steps_to_trace -= 1
        if self._tracer is None:
            self._tracer, self._thread = Tracer(TraceOptions(keep_going=True)), threading.get_ident()
            self._tracer.start()
            self._tracer.resume(number, peaks.largest("loss"), peaks.largest("weight"))

    def stop_tracing(self) -> None:
        if self._tracer is not None and self._thread == threading.get_ident():
            tracer, self._tracer, self._steps_to_trace = self._tracer, None, 0
            tracer.stop(failed=True)

    def _from_trace(self, step: Step, context: StepContext) -> Outcome:
        if (tracer := self._tracer) is None:
            return Outcome()
        for bad in step.bad:
            if bad.kind in ("gradient", "buffer"):
                tracer.frontend.guard_found(bad.tensor, bad.kind, findings.where(bad), sys._getframe())
        report, steps = tracer.settled_report(), tracer.steps
        # A new tracer takes over after the update, since this one would not report the same origin again.
        left = self._steps_to_trace
        self.stop_tracing()
        self._steps_to_trace = left
        own = (each for each in report.findings if each.symptom.kind in STOPPING and not is_from_another_rank(each))
        # The tracer does not count an update that was held back.
        return Outcome(tuple(_renumbered(each, context.number - steps) for each in own)[:1])

    def _replay(self, step: Step, context: StepContext, blank: Finding, update: Place) -> Outcome:
        """Every rank takes the same way through here."""
        ranks, calls = context.ranks, self._calls.current
        reason = next(filter(None, (call.why_unreplayable() for call in calls)), None)
        if ranks.most(len(calls)) != -ranks.most(-len(calls)):
            reason = "the ranks have not kept the same calls"
        reason = ranks.best(reason is not None, reason)[0]
        bad_loss = bool(ranks.most(any(bad.kind == "loss" for bad in step.bad)))
        if ranks.size == 1:
            calls = sorted(calls, key=lambda call: call.is_evaluation)
        for call in () if reason else calls:
            try:
                outcome = _replay_call(call, step, context, backward=step.verdict is Verdict.FAULT and not bad_loss)
            except Exception as error:
                if ranks.size > 1:  # the others may be waiting in a collective, and only this rank's end can free them
                    raise
                reason = f"it raised {type(error).__name__} when it was called again: {error}"
                break
            if ranks.most(bool(outcome.findings)):
                return self._found(outcome, call, blank, update)
        if not ranks.most(step.verdict is not Verdict.DOUBT or any(_is_no_mask(bad.counts) for bad in step.bad)):
            return Outcome()
        if not step.bad:
            return self._outside(Outcome((findings.explained(blank, "elsewhere"),)))
        between = self._between(step, reason, update, bad_loss=bad_loss)
        finding = findings.explained(blank, "outside" if self._were_all_replayed(reason) else "unreplayed", between)
        if self._follows:
            finding = dataclasses.replace(finding, fix=_NEXT_TIME)
        return self._outside(Outcome((finding,)))

    def _found(self, outcome: Outcome, call: ModelCall, blank: Finding, update: Place) -> Outcome:
        if not outcome.findings or is_from_another_rank(outcome.findings[0]):
            return Outcome((findings.explained(blank, "elsewhere"),))
        finding = findings.with_batch(_as_if_at(outcome.findings[0], call.place, update), call.inputs)
        if blank.symptom.kind:
            finding = dataclasses.replace(finding, symptom=blank.symptom)
        if finding.origin.op != FIRST_USE:
            return outcome._replace(findings=(finding,))
        explanation = f"{finding.explanation} It came {_span(self._last_update, call.place)}."
        return self._outside(outcome._replace(findings=(dataclasses.replace(finding, explanation=explanation),)))

    def _outside(self, outcome: Outcome) -> Outcome:
        self._steps_to_trace = STEPS_TRACED * self._follows
        return outcome

    def _were_all_replayed(self, reason: str | None) -> bool:
        return not reason and bool(self._calls.current) and self._calls.is_whole

    def _between(self, step: Step, reason: str | None, update: Place, *, bad_loss: bool) -> str:
        calls, backward = self._calls.current, step.place or update
        if not self._were_all_replayed(reason):
            why = f"cannot be replayed, since {reason}" if reason else "were not all seen or kept"
            return f"The model's calls {why}. The value was born {_span(self._last_update, update)}"
        if bad_loss:
            # The loss may also have met a value that was made before the model ran, such as a label.
            span, before = _span(calls[-1].place, backward), _span(self._last_update, calls[0].place)
            earlier = "" if before == span else f". It was born there, or earlier, {before}"
            return f"The model's output is sound, so the value entered the loss {span}{earlier}"
        if any(not _is_finite(each) for call in calls for each in call.output_gradients.values()):
            span = _span(calls[-1].place, backward)
            return f"The gradient was bad when it reached the model. It was born in the derivative of the code {span}"
        span = _span(calls[0].place, update)
        return f"A replay of the model's calls is clean, so the value was born outside them, {span}"


def _replay_call(call: ModelCall, step: Step, context: StepContext, *, backward: bool) -> Outcome:
    watched, keep = step.watched, context.dump is not None
    tracer = Tracer(TraceOptions(sync=True, eager=True, keep_going=True), keep_calls=keep)
    if backward:
        watched.drop_gradients()
    with tracing(tracer, context.number, context.peaks):
        # A sharded model frees its weights after a forward pass only if no backward pass is to follow.
        with contextlib.nullcontext() if backward else parallel.without_backward(call.module):
            output = call.run(gradients=backward or not watched.sharded)
        roots = roots_of(output)
        if backward and roots:
            gradients = [_gradient_for(call, *root) for root in roots]
            watched.backward(call.module, [root for _, root in roots], gradients)
        elif any(bad.kind == "loss" for bad in step.bad):
            for _, tensor in roots or leaves(output, ""):
                if isinstance(tensor, Tensor):
                    tracer.frontend.guard_found(tensor, "result", "in the model's output", sys._getframe())
        groups = {"buffer": watched.buffers()} | ({"gradient": watched.trained()["gradient"]} if backward else {})
        for bad in (spoilt := list(filter(watched.is_news, StepCheck(step.probe, groups).finish().bad))):
            tracer.frontend.guard_found(bad.tensor, bad.kind, findings.where(bad), sys._getframe())
    fails = bool(spoilt) or _holds_nan(roots or leaves(output, ""), step)
    step.probe.silence()
    traced = tracer.report()
    kinds = (*STOPPING, "read") if not backward else STOPPING
    places = [place for place, each in enumerate(traced.findings) if each.symptom.kind in kinds]
    # An origin is reported once, at its first symptom. That may be a router's argmax, on the way to the output.
    places += [place for place, each in enumerate(traced.findings) if fails and each.symptom.kind in _ON_THE_WAY]
    position = next(iter(places), None)
    if position is None:
        return Outcome()
    finding = traced.findings[position]
    if backward and any(path not in call.output_gradients for path, _ in roots):
        finding = dataclasses.replace(finding, uncertain=finding.uncertain or _GUESSED)
    return Outcome((finding,), dataclasses.replace(traced, warnings=()), tracer.origin_call(position))


def _holds_nan(outputs: Leaves, step: Step) -> bool:
    found = {path: leaf for path, leaf in outputs if isinstance(leaf, Tensor) and is_plain(leaf)}
    check = StepCheck(step.probe, {"result": (list(found), list(found.values()))})
    return any(_is_no_mask(bad.counts) for bad in check.finish().bad)


def _gradient_for(call: ModelCall, path: str, root: Tensor) -> Tensor:
    """One that is not finite was spoilt outside the model."""
    if (kept := call.output_gradients.get(path)) is not None and kept.shape == root.shape:
        return kept.nan_to_num(0, 0, 0)
    return torch.full_like(root, 1 / max(root.numel(), 1) ** 0.5)


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.isfinite().all())


def _is_no_mask(counts: Any) -> bool:
    return bool(counts.nan or counts.posinf)


def _span(first: Place | None, last: Place) -> str:
    start, end = (phrases.place(*line_of(place)) if place else "" for place in (first, last))
    if not (start and end):
        return f"before {end or 'the update'}"
    return f"at {end}" if start == end else f"between {start} and {end}"


def _as_if_at(finding: Finding, call: Place, update: Place) -> Finding:
    """The replay was called from the update. The program had called the model from elsewhere."""
    if call.line is None or update.line is None:
        return finding
    here, there = update.line, call.line

    def moved(item: Any) -> Any:
        if (item.file, item.line) != (here.file, here.line):
            return item
        source = {"source": there.source} if hasattr(item, "source") else {}
        return dataclasses.replace(item, file=there.file, line=there.line, **source)

    shared = _common_length(finding.stack, update.frames)
    stack = (*call.frames, *finding.stack[shared:]) if shared else finding.stack
    return dataclasses.replace(
        finding, origin=moved(finding.origin), chain=tuple(map(moved, finding.chain)), stack=stack
    )


def _common_length(one: Sequence[_T], other: Sequence[_T]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (mine, theirs) in pairs if mine != theirs), min(len(one), len(other)))


def _renumbered(finding: Finding, shift: int) -> Finding:
    shifted = functools.partial(_shifted, shift=shift)
    chain = tuple(map(shifted, finding.chain))
    return dataclasses.replace(finding, origin=shifted(finding.origin), symptom=shifted(finding.symptom), chain=chain)


def _shifted(item: Any, shift: int) -> Any:
    return item if item.step is None else dataclasses.replace(item, step=item.step + shift)
