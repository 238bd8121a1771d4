"""Decides before an update whether its step is a spike, and whether that is to be skipped. All ranks decide alike."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable

from torch.optim import Optimizer

from tensorsan._analyses.spikes import Figures, Spike, SpikeDetector
from tensorsan._frontends.torch.external_inputs import own_rank
from tensorsan._guard.torch import dump, hooks, saves
from tensorsan._guard.torch.model_calls import ModelCalls
from tensorsan._guard.torch.replay import eagerly
from tensorsan._guard.torch.snapshot import BufferCopy, RandomState
from tensorsan._guard.torch.spikes import Evidence, Explanation, explain
from tensorsan._guard.torch.step import Step
from tensorsan._guard.torch.verdict import StepChecker
from tensorsan._guard.torch.watched import Watched
from tensorsan._guard.torch.window import Window
from tensorsan._report import Report
from tensorsan._trace.places import Place


class SpikeReview:
    def __init__(self, checker: StepChecker, window: Window, watched: Watched, calls: ModelCalls) -> None:
        self._checker, self._window, self._watched, self._calls = checker, window, watched, calls
        self._machine = window.machine
        self._detectors: weakref.WeakKeyDictionary[Optimizer, SpikeDetector] = weakref.WeakKeyDictionary()
        """One for each optimizer, since the losses of a generator and its critic have nothing in common."""

    def limits(self, optimizer: Optimizer | None) -> Figures | None:
        """If the optimizer is not yet known, the lowest limits of any."""
        if optimizer is not None:
            return detector.limits() if (detector := self._detectors.get(optimizer)) else None
        limits = [detector.limits() for detector in self._detectors.values()]
        return Figures(*map(min, zip(*limits, strict=True))) if limits else None

    def forget(self) -> None:
        self._detectors.clear()

    def review(self, optimizer: Optimizer, place: Callable[[], Place], step: Step | None = None) -> Report | None:
        """Return the report of a spike that is to be skipped. Any other is logged here. `step` has the batch."""
        machine, window, number = self._machine, self._window, self._machine.step
        if not machine.options.spikes or (figures := window.take_figures()) is None:
            return None
        detector = self._detectors.get(optimizer) or self._detectors.setdefault(optimizer, SpikeDetector())
        ranks = self._checker.ranks(trains=True)
        # Judging a spike takes more collectives, so ranks do it only after an alarm that all of them saw.
        may_be_spike = window.has_alarmed or ranks.size == 1
        spike = detector.judge(number, figures) if may_be_spike else None
        may_skip = spike is not None and machine.may_skip and not spike.persists
        report, skips = None, False
        is_worth_a_look = spike is not None and (may_skip or spike.is_news)
        if ranks.most(is_worth_a_look) if window.has_alarmed else is_worth_a_look:
            report, skips = self._agree(spike, may_skip, place(), step)
        detector.add(number, figures, spike, skipped=skips)
        if skips:
            self._checker.peaks.skipped.append(number)
        window.has_spiked = spike is not None
        if report is not None and not skips:
            machine.spike(report, number, skipped=False)
        return report if skips else None

    def _agree(
        self, spike: Spike | None, may_skip: bool, place: Place, step: Step | None
    ) -> tuple[Report | None, bool]:
        ranks, folder = self._checker.ranks(trains=True), self._machine.options.dump
        batch, random = (step.batch, step.random) if step else (self._calls.inputs(), self._calls.first_random_state())
        worth, report, skips = 0, None, False
        if spike is not None:
            watched, calls = self._watched, self._calls
            evidence = Evidence(
                spike.step,
                place,
                batch,
                calls.current,
                calls.earlier,
                watched.named_models(),
                self._checker.peaks,
                own_rank() is None,
                self._checker.loss_scale or 1.0,
            )
            finding, blames_batch = self._explain(spike, evidence)
            # Averaged gradients jump on every rank, and the loss or an input only on the one with the bad batch.
            is_here = spike.figure == "loss" or finding.origin.tensor is not None
            rank = own_rank() if is_here or ranks.size == 1 else None
            finding = dataclasses.replace(finding, origin=dataclasses.replace(finding.origin, rank=rank))
            skips = may_skip and blames_batch
            if skips or spike.is_news:
                report = Report(findings=(finding,), magnitudes=self._checker.peaks.magnitudes())
                worth = 1 + skips + 2 * is_here
        (report, skips), is_own = ranks.best(worth, (report, skips))
        if report is None or not skips:
            return report, skips
        fill = functools.partial(dump.fill, batch=batch, random=random, finding=report.findings[0], call=None)
        with saves.unchecked():
            return dump.write_on_one_rank(ranks, is_own, folder, report, self._machine.step, fill), skips

    def _explain(self, spike: Spike, evidence: Evidence) -> Explanation:
        """The update may yet be made, so the forward passes leave no trace."""
        random, buffers = RandomState(), BufferCopy()
        buffers.take(self._watched.slots)
        try:
            with hooks.unwatched(), eagerly():
                return explain(spike, evidence)
        finally:
            buffers.restore()
            random.restore()
