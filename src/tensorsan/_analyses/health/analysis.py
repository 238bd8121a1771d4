"""Takes the health records of a run, and says each thing that they show once."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from tensorsan._analyses.blame.entries import with_entry
from tensorsan._analyses.blame.suppressor import Suppressor
from tensorsan._analyses.health import moments, overflows
from tensorsan._analyses.health.flushing import check_gradients
from tensorsan._analyses.health.problems import Level, Problem
from tensorsan._analyses.health.rounding import Rounding
from tensorsan._analyses.health.updates import Update
from tensorsan._render.phrases import is_frameworks
from tensorsan._report import Finding, Note, Origin, Report, Symptom
from tensorsan._trace import thresholds
from tensorsan._trace.health_records import ClipNorm, MomentOverflow, UpdateSample
from tensorsan._trace.places import SavedPlace, line_of
from tensorsan._trace.records import Forked, Record
from tensorsan._trace.session import Analysis

STALLED, HARMED = "learning", "step"
"""The kinds of symptom: the run does not learn as it should, or its steps harm the weights."""

_MOST_OPTIMIZERS = 1024
_LOOKS_FOR_HARM = 8
"""Samples in a row after a moment has underflowed. The steps grow large only in the updates that follow."""


@dataclass(frozen=True)
class HealthNews:
    """What has been learned since the last time of asking. It is false if that is nothing."""

    findings: tuple[Finding, ...] = ()
    warnings: tuple[Note, ...] = ()
    figures: dict[str, float] = field(default_factory=dict)
    """Those of the latest sampled update, for a tracker."""
    step: int | None = None
    """The step of the latest record."""
    harmful: bool = False
    """Whether one of the findings says that the weights are being harmed, so that the run should stop."""

    def __bool__(self) -> bool:
        return bool(self.findings or self.warnings or self.figures)


_NO_NEWS = HealthNews()


def stops_run(finding: Finding) -> bool:
    """True of every finding but those of a run that only fails to learn."""
    return finding.symptom.kind != STALLED


@dataclass
class _Optimizer:
    rounding: Rounding = field(default_factory=Rounding)
    step: int = 0
    suspected: dict[tuple[str, Level], int] = field(default_factory=dict)
    """Each problem that is not yet confirmed, with the samples in a row that showed it."""
    looks_for_harm: int = 0


class Health(Analysis):
    """`ignore` has the patterns of lines and modules whose problems are suppressed."""

    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self.findings: list[Finding] = []
        self.warnings: list[Note] = []
        self._suppressor = Suppressor(ignore, lambda: None)
        self._optimizers: dict[int, _Optimizer] = {}
        self._said: dict[tuple[object, ...], Level] = {}
        self._news = _NO_NEWS

    def is_due(self, optimizer: int, updates: int) -> bool:
        """Whether to sample the next update of an optimizer that has made this many."""
        if updates < thresholds.FIRST_SAMPLED_UPDATES or updates % thresholds.SAMPLE_PERIOD == 0:
            return True
        known = self._optimizers.get(optimizer)
        return known is not None and bool(known.suspected or known.looks_for_harm)

    def take(self, record: Record) -> None:
        if isinstance(record, UpdateSample):
            # A program may have asked NumPy to raise at an underflow.
            with np.errstate(all="ignore"):
                self._judge(record)
        elif isinstance(record, MomentOverflow):
            self._say(overflows.moment_overflow(record), record)
        elif isinstance(record, ClipNorm) and math.isinf(record.norm):
            self._say(overflows.clip_overflow(record), record)
        elif isinstance(record, Forked):
            self.findings, self.warnings, self._news, self.has_news = [], [], _NO_NEWS, False

    def news(self) -> HealthNews:
        news, self._news, self.has_news = self._news, _NO_NEWS, False
        return news

    def add_to(self, report: Report) -> Report:
        # A trace sees the ops of most optimizers, and then has the very op that overflowed.
        is_blamed = any(finding.origin.phase == "optimizer" for finding in report.findings)
        findings = list(report.findings)
        for finding in self.findings:
            if not (is_blamed and finding.cause == "moment_overflow"):
                later = (at for at, each in enumerate(findings) if (each.time or math.inf) > (finding.time or math.inf))
                findings.insert(next(later, len(findings)), finding)
        return dataclasses.replace(
            report,
            findings=tuple(findings),
            warnings=(*report.warnings, *self.warnings),
            ignored=(*report.ignored, *self._suppressor.rows()),
        )

    def _judge(self, sample: UpdateSample) -> None:
        known = self._optimizers[sample.optimizer] = self._optimizers.pop(sample.optimizer, _Optimizer())
        if len(self._optimizers) > _MOST_OPTIMIZERS:
            del self._optimizers[next(iter(self._optimizers))]
        known.step, known.looks_for_harm = sample.step, max(0, known.looks_for_harm - 1)
        earlier, known.suspected = known.suspected, {}
        updates = [Update(samples) for samples in sample.weights]
        # A NaN has its own finding, with its origin.
        if not updates or not all(update.is_finite for update in updates):
            return
        if overflow := moments.overflow_in(sample, updates):
            self.take(overflow)
        figures: dict[str, float] = {}
        steps = moments.check_steps(sample, updates, figures)
        underflow = moments.check_underflow(sample, updates, figures)
        flushed = check_gradients(sample, updates, figures)
        lost = self._lost_update(known, sample, updates, figures)
        # Where one problem causes another, only the cause is told, unless the effect harms the weights.
        if steps and steps.level < Level.HARM and (underflow or self._was_said("moment_underflow", sample)):
            steps = None
        if (flushed and flushed.level > Level.WARNING) or self._was_said("moment_overflow", sample):
            lost = None
        for problem in filter(None, (underflow, steps, flushed, lost)):
            if self._was_said(problem.cause, sample) >= problem.level:
                continue
            key = problem.cause, problem.level
            if (seen := earlier.get(key, 0) + 1) < problem.confirmations:
                known.suspected[key] = seen
                continue
            self._say(problem, sample)
            if problem in (underflow, steps) and problem.level < Level.HARM:
                known.looks_for_harm = _LOOKS_FOR_HARM
        self._news = dataclasses.replace(self._news, figures=figures, step=sample.step)

    def _lost_update(
        self, known: _Optimizer, sample: UpdateSample, updates: list[Update], figures: dict[str, float]
    ) -> Problem | None:
        problem = known.rounding.check(updates, sample.framework)
        if known.rounding.lost is not None:
            figures["update_lost"] = known.rounding.lost
        if problem is None or problem.level is Level.WARNING:
            return problem
        recent = sample.step - 2 * thresholds.SAMPLE_PERIOD * len(self._optimizers)
        running = [each.rounding for each in self._optimizers.values() if each.step >= recent]
        stalled = sum(each.elements for each in running if each.loses_most)
        is_minor = stalled < thresholds.LEAST_PART_OF_A_MODEL * sum(each.elements for each in running)
        return dataclasses.replace(problem, level=Level.WARNING) if is_minor else problem

    def _was_said(self, cause: str, record: UpdateSample | MomentOverflow | ClipNorm) -> int:
        """The level at which it was said of this line, or 0."""
        return self._said.get((cause, *line_of(record.place)), 0)

    def _say(self, problem: Problem, record: UpdateSample | MomentOverflow | ClipNorm) -> None:
        if self._was_said(problem.cause, record) >= problem.level:
            return
        place, (file, line) = record.place, line_of(record.place)
        self._said[problem.cause, file, line] = problem.level
        count = self._suppressor.count
        names = [name for name in problem.names if not count(SavedPlace(place.frames, name))]
        if place.deliberate or (not names if problem.names else count(place)):
            return
        problem = dataclasses.replace(problem, names=names)
        news = dataclasses.replace(self._news, step=record.step)
        if problem.level is Level.WARNING:
            note = Note(f"{problem.what}. {problem.explanation} {problem.fix}", file, line)
            self.warnings.append(note)
            self._news = dataclasses.replace(news, warnings=(*news.warnings, note))
        else:
            finding = with_entry(_finding(problem, record), self._suppressor.project)
            self.findings.append(finding)
            harmful = news.harmful or problem.level is Level.HARM
            self._news = dataclasses.replace(news, findings=(*news.findings, finding), harmful=harmful)
        self.has_news = True


def _finding(problem: Problem, record: UpdateSample | MomentOverflow | ClipNorm) -> Finding:
    place, (file, line) = record.place, line_of(record.place)
    tensor = ".".join(filter(None, (problem.names[0], problem.part))) if problem.names else None
    # Reports are merged by origin, so two causes in one tensor differ in whether the optimizer's own step is named.
    in_step = isinstance(record, UpdateSample) and problem.cause in ("moment_underflow", "oversized_step")
    op = f"{record.optimizer_name}.step" if in_step and isinstance(record, UpdateSample) else None
    phase = "backward" if problem.cause == "gradient_underflow" else "optimizer"
    is_harm = problem.level is Level.HARM
    source, stack = place.line.source if place.line else "", list(place.frames)
    # The frames that call an optimizer's hooks say nothing.
    while len(stack) > 1 and is_frameworks(stack[-1]):
        stack.pop()
    return Finding(
        Origin(file, line, op, phase=phase, step=record.step, tensor=tensor),
        problem.cause,
        problem.explanation,
        problem.fix,
        Symptom(HARMED if is_harm else STALLED, problem.what, file, line, source, step=record.step),
        stack=tuple(stack),
        # Without a time it comes after every finding that stops a run.
        time=time.time() if is_harm else None,
    )
