"""Runs a bad step again under the tracer, on all ranks together, and says what that shows."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tensorsan._analyses.peaks import Peaks
from tensorsan._frontends.torch.private import COMPILER
from tensorsan._guard.torch import findings, replayability
from tensorsan._guard.torch.ranks import Ranks
from tensorsan._guard.torch.step import FunctionStep, Rerun
from tensorsan._guard.torch.step_check import Bad, Verdict
from tensorsan._report import Finding, Report
from tensorsan._report.collectives import is_from_another_rank
from tensorsan._trace.inspector import SavedCall
from tensorsan._trace.options import TraceOptions
from tensorsan._tracers.torch import Tracer
from tensorsan._views.pytrees import Leaves

# Of several ranks' births, the one in the earliest phase may have led to the others.
_PHASES = "optimizer", "backward", "forward", "input"
STOPPING = "loss", "gradient", "collapse", "buffer"


class Outcome(NamedTuple):
    findings: tuple[Finding, ...] = ()
    """The last is that of the fault itself. There are none if the values turn out to be harmless."""
    traced: Report = Report()
    origin_call: SavedCall | None = None
    """The op in which the fault was born, for a dump."""


class Replay:
    def __init__(self, step: FunctionStep, ranks: Ranks, peaks: Peaks, number: int | None, earlier_calls: int) -> None:
        self._step, self._ranks, self._peaks = step, ranks, peaks
        self._number, self._earlier_calls = number, earlier_calls

    def run(self, blank: Finding, *, keep_calls: bool) -> Outcome:
        """`blank` has the symptom and no origin. Every rank takes the same way through here."""
        step, ranks = self._step, self._ranks
        if reason := self._agreed(step.why_unreplayable()):
            return self._blocked(blank, reason)
        batch = replayability.copies_of(step.batch)
        tracer = Tracer(TraceOptions(sync=True, eager=True, keep_going=True), keep_calls=keep_calls)
        rerun = step.again(tracing(tracer, self._number, self._peaks), lambda bad: self._judge(tracer, bad))
        if rerun.error is not None and ranks.size > 1:
            # The others may be waiting in a collective of the step, and only this rank's end can free them.
            raise rerun.error
        traced = tracer.report()
        if reason := self._agreed(self._deviation(rerun, batch)):
            return self._blocked(blank, reason)
        if not self._fails(rerun):
            if step.verdict is Verdict.DOUBT and all(bad.kind == "weight" for bad in step.bad) and ranks.size == 1:
                return Outcome(traced.findings[:1], traced)
            return Outcome(() if step.error else self._without_origin(blank), traced)
        born = [each for each in traced.findings if not is_from_another_rank(each)]
        # What comes after the first symptom that would have stopped the step is only its aftermath.
        del born[1 + next((place for place, each in enumerate(born) if each.symptom.kind in STOPPING), len(born)) :]
        if not ranks.most(bool(traced.findings)):
            harmless = step.verdict is Verdict.DOUBT or step.error
            return Outcome(() if harmless else (findings.explained(blank, "unseen"),), traced)
        if not born:
            return Outcome(traced.findings[:1] or (findings.explained(blank, "elsewhere"),), traced)
        call = tracer.origin_call(traced.findings.index(born[-1]))
        return Outcome(tuple(findings.with_batch(each, step.batch) for each in born), traced, call)

    def _judge(self, tracer: Tracer, bad: Sequence[Bad]) -> None:
        # Under a loss scaler, gradients that overflow beside another fault are still harmless.
        scaled = self._step.call.scaler is not None and any(each.kind != "gradient" for each in bad)
        for each in bad:
            # The tracer has judged a number when it left PyTorch, if it was ever there.
            if each.kind != "loss" and not (scaled and each.kind == "gradient") and not self._is_number(each):
                tracer.frontend.guard_found(each.tensor, each.kind, findings.where(each), sys._getframe())

    def _is_number(self, bad: Bad) -> bool:
        return bad.kind == "result" and bad.name in self._step.call.numbers

    def _may_be_meant(self, bad: Bad) -> bool:
        return bad.kind == "weight" or self._is_number(bad)

    def _deviation(self, rerun: Rerun, batch: Leaves) -> str | None:
        step = self._step
        now = dict(step.batch)
        for path, copy in batch:
            if not replayability.same(copy, now[path]):
                return replayability.changes(path)
        first, second = step.call.inputs, rerun.call.inputs
        if first and second and (len(first) != len(second) or not all(map(replayability.same, first, second))):
            return replayability.OTHER_DATA
        if rerun.error is not None and type(rerun.error) is not type(step.error):
            return f"it raised {type(rerun.error).__name__} when it was run again: {rerun.error}"
        before, after = ({(bad.kind, bad.name) for bad in run} for run in (step.bad, rerun.bad))
        if before and after and (not before & after or (("loss", "loss") in after - before)):
            return replayability.OTHER_DAMAGE
        return None

    def _fails(self, rerun: Rerun) -> bool:
        return bool(self._ranks.most(bool(rerun.bad) or rerun.error is not None))

    def _without_origin(self, blank: Finding) -> tuple[Finding, ...]:
        """The traced replay was clean. More runs tell why."""
        step = self._step
        if self._fails(step.again(contextlib.nullcontext())):
            if self._fails(step.again(eagerly())):
                return (findings.explained(blank, "unwatched"),)
            return self._in_compiled_code() or (findings.explained(blank, "compiled"),)
        if self._passes_unproven():
            return ()
        return (findings.explained(blank, "window" if self._earlier_calls else "once"),)

    def _in_compiled_code(self) -> tuple[Finding, ...]:
        """One more traced run, with the kernels that fail."""
        tracer = Tracer(TraceOptions(sync=True, keep_going=True))
        self._step.again(tracing(tracer, self._number, self._peaks), lambda bad: self._judge(tracer, bad))
        return tuple(each for each in tracer.report().findings[:1] if each.cause == "compiler_mismatch")

    def _agreed(self, reason: str | None) -> str | None:
        return self._ranks.best(reason is not None, reason)[0]

    def _blocked(self, blank: Finding, reason: str) -> Outcome:
        if self._step.error or self._passes_unproven(masks_too=True):
            return Outcome()
        return Outcome((findings.explained(blank, "unreplayable", reason),))

    def _passes_unproven(self, *, masks_too: bool = False) -> bool:
        """With no replay to tell, a -Inf is nearly always a mask, and a Python number often the program's own word."""
        step = self._step
        suspects = [bad for bad in step.bad if not masks_too or bad.counts.nan or bad.counts.posinf]
        if self._ranks.most(step.verdict is not Verdict.DOUBT or not all(map(self._may_be_meant, suspects))):
            return False
        step.undecided = suspects[0].name if suspects else None
        return True


def worth(finding: Finding, has_bad: bool) -> int:
    """How well a rank's finding explains the fault. The best is the one that all ranks report."""
    if finding.origin.op is None or is_from_another_rank(finding):
        return has_bad + (has_bad and finding.symptom.kind == "loss")
    # ZeRO 3 pads what it reduces with unwritten memory, where an earlier fault's NaN may still lie.
    if finding.cause == "unwritten_memory":
        return 3
    return 4 + (_PHASES.index(finding.origin.phase) if finding.origin.phase in _PHASES else 0)


@contextlib.contextmanager
def tracing(tracer: Tracer, number: int | None, peaks: Peaks) -> Iterator[None]:
    tracer.start()
    try:
        tracer.resume(number, peaks.largest("loss"), peaks.largest("weight"))
        yield
    finally:
        tracer.stop(failed=True)


@contextlib.contextmanager
def eagerly() -> Iterator[Any]:
    with torch.compiler.set_stance("force_eager") if COMPILER in sys.modules else contextlib.nullcontext():
        yield
