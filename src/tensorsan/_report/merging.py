"""One report from those of several processes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensorsan._report import Finding, Ignored, Magnitudes, Report
from tensorsan._report.collectives import is_from_another_rank
from tensorsan._report.model import Run


def merge_reports(reports: Sequence[Report]) -> Report:
    findings = _merge_findings(finding for report in reports for finding in report.findings)
    return Report(
        findings=findings,
        warnings=tuple(dict.fromkeys(note for report in reports for note in report.warnings)),
        ignored=_merge_ignored(birth for report in reports for birth in report.ignored),
        unchecked=tuple(dict.fromkeys(part for report in reports for part in report.unchecked)),
        magnitudes=_magnitudes(reports, findings),
        run=_run(reports, findings),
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


def _run(reports: Sequence[Report], findings: Sequence[Finding]) -> Run | None:
    """That of the process with the first finding, or of one that trains. A launcher comes before its ranks."""
    has_first = (report for report in reports if findings and findings[0] in report.findings)
    has_stepped = (report for report in reports if report.magnitudes)
    return next((report.run for report in (*has_first, *has_stepped, *reversed(reports)) if report.run), None)


def _merge_ignored(births: Iterable[Ignored]) -> tuple[Ignored, ...]:
    counts: dict[Ignored, int] = {}
    for birth in births:
        key = replace(birth, count=0)
        counts[key] = counts.get(key, 0) + birth.count
    return tuple(replace(birth, count=count) for birth, count in counts.items())
