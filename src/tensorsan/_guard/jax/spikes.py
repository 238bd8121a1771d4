"""Judges the loss of each JAX step against its history."""

from __future__ import annotations

from typing import NamedTuple

from tensorsan._analyses.spike_findings import finding_from_history
from tensorsan._analyses.spikes import Figures, SpikeDetector
from tensorsan._frontends.jax import private
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._guard.machine import Machine
from tensorsan._report import Report


class SpikeReport(NamedTuple):
    report: Report
    is_skipped: bool


class LossSpikes:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._detector = machine, SpikeDetector()

    def judge(self, step: int, loss: float, *, can_skip: bool) -> SpikeReport | None:
        """None unless the step is to be skipped or is worth a warning."""
        figures = Figures(loss=loss)
        if (spike := self._detector.judge(step, figures)) is None:
            self._detector.add(step, figures, None, skipped=False)
            return None
        finding = finding_from_history(spike, JaxPlace(private.here()))
        is_skipped = can_skip and self._machine.may_skip and finding.cause == "bad_batch"
        self._detector.add(step, figures, spike, skipped=is_skipped)
        return SpikeReport(Report(findings=(finding,)), is_skipped) if is_skipped or spike.is_news else None
