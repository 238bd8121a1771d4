"""One report from the parts that the program's processes left."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from tensorsan._imports import is_installed, needs_extra
from tensorsan._launch.parts import Part
from tensorsan._origin.collectives import is_from_another_rank
from tensorsan._report import Finding, Ignored, Magnitudes, Report, Unchecked
from tensorsan.status import Explanation

_EARLIER_THREAD = "it was running before PyTorch was imported; import torch before starting any thread"
_NOT_BOOTED = (
    "it loaded PyTorch without being traced: Python was started with -I, -E or -S, or with PYTHONPATH replaced "
    "(add to it instead)"
)


@dataclass(frozen=True)
class Evidence:
    """All that the launcher knows of a run."""

    parts: Sequence[Part] = ()
    status: int | None = None
    """The program's exit status as a shell gives it; None while it runs."""
    signal: str | None = None
    """The name of the signal that the program died of."""
    root: int = 0
    from_step: int = 0
    stopped: bool = False
    """Whether a finding asked the program to stop."""
    dismissed: Set[int] = frozenset()
    living: Set[int] = frozenset()
    unarmed: Sequence[str] = ()
    untraced: Mapping[int, str] = field(default_factory=dict)
    statuses: tuple[Explanation, ...] = ()
    """The GPU errors that the program died of."""

    @property
    def traced(self) -> bool:
        return any(part.traced and part.steps >= self.from_step for part in self.parts)


def merge(evidence: Evidence) -> Report:
    reports = [part.report for part in evidence.parts]
    findings = _merge_findings(finding for report in reports for finding in report.findings)
    gaps = list(_gaps(evidence, bool(findings)))
    if not gaps and not findings and not evidence.traced:
        # Whatever the tracers listed as unchecked is within this.
        unchecked = [Unchecked("the whole program", _why_nothing_was_traced(evidence))]
    else:
        unchecked = [*gaps, *(entry for report in reports for entry in report.unchecked)]
    return Report(
        program_status=evidence.status,
        findings=findings,
        warnings=tuple(dict.fromkeys(note for report in reports for note in report.warnings)),
        ignored=_merge_ignored(birth for report in reports for birth in report.ignored),
        unchecked=tuple(dict.fromkeys(unchecked)),
        statuses=evidence.statuses,
        magnitudes=_magnitudes(reports, findings),
    )


def _merge_findings(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    ordered = sorted(findings, key=lambda finding: math.inf if finding.time is None else finding.time)
    # The other rank's own finding says more.
    real = [finding for finding in ordered if not is_from_another_rank(finding)]
    firsts: dict[object, Finding] = {}
    for finding in real or ordered:
        firsts.setdefault(replace(finding.origin, step=None, rank=None), finding)
    return tuple(firsts.values())


def _magnitudes(reports: Sequence[Report], findings: Sequence[Finding]) -> tuple[Magnitudes, ...]:
    """Those of the process that has the first finding, or else of the first that has any."""
    ranked = sorted(reports, key=lambda report: not (findings and findings[0] in report.findings))
    return next((report.magnitudes for report in ranked if report.magnitudes), ())


def _merge_ignored(births: Iterable[Ignored]) -> tuple[Ignored, ...]:
    counts: dict[Ignored, int] = {}
    for birth in births:
        key = replace(birth, count=0)
        counts[key] = counts.get(key, 0) + birth.count
    return tuple(replace(birth, count=count) for birth, count in counts.items())


def _gaps(evidence: Evidence, has_findings: bool) -> Iterator[Unchecked]:
    for why in evidence.unarmed:
        yield Unchecked("a process that imported PyTorch", why)
    for command in evidence.untraced.values():
        yield Unchecked(f"the process `{command}`", _NOT_BOOTED)
    for part in evidence.parts:
        for name in part.earlier_threads:
            yield Unchecked(f"the thread {name} of {part.program}", _EARLIER_THREAD)
    if evidence.status is None:
        yield Unchecked("the rest of the run", "this report was written before the program ended")
        return
    if evidence.stopped:
        if not has_findings:
            yield Unchecked("the rest of the run", "a process stopped at a finding, but could not save it")
        # Processes that were ended on account of the finding are no news.
        return
    if evidence.signal:
        yield Unchecked("the end of the run", f"the program was killed by {evidence.signal}")
    for part in evidence.parts:
        if part.finished or part.pid in evidence.dismissed or (evidence.signal and part.pid == evidence.root):
            continue
        why = "it outlived the program" if part.pid in evidence.living else "it was killed before it could finish"
        yield Unchecked(f"the end of process {part.pid} ({part.program})", why)


def _why_nothing_was_traced(evidence: Evidence) -> str:
    if not evidence.parts:
        advice = "" if is_installed("torch") else f"; {needs_extra('tracing', 'torch')}"
        return f"it never imported PyTorch, so nothing was traced{advice}"
    steps = max(part.steps for part in evidence.parts)
    if steps < evidence.from_step:
        return f"--from-step {evidence.from_step} was never reached: the optimizer steps numbered {steps}"
    if evidence.from_step:
        return f"it ran no op after --from-step {evidence.from_step} was reached, so nothing was traced"
    return "it imported PyTorch but ran no op, so nothing was traced"
