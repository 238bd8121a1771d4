"""One comparison, from its first recording to its report."""

from __future__ import annotations

import dataclasses
import functools

from tensorsan._analyses import health
from tensorsan._analyses.blame.entries import with_entry
from tensorsan._analyses.blame.suppressor import Suppressor
from tensorsan._analyses.compare.outcome import SUPPRESSED, Outcome, summary
from tensorsan._compare.methods import Methods
from tensorsan._compare.progress import RunCounter
from tensorsan._compare.runner import RunFailedError, Runner
from tensorsan._compare.runs import Runs
from tensorsan._report import Finding, Note, Report, Unchecked
from tensorsan._trace.patterns import Suppressions
from tensorsan._trace.results import DoesNotFitError

_UNTRACED_NAN = Unchecked("the NaN in an output", "it was left out of the comparison, and no trace found its origin")


def compare(
    program: Runner, against: str, reference: Runner | None, suppressions: Suppressions, *, progress: bool = False
) -> Report:
    """`against` is one of the words, or else names `reference`."""
    runs = Runs(program, reference, RunCounter(5 if reference else 3, shown=progress))
    suppressor = Suppressor(suppressions, lambda: None)
    outcome, failure = Outcome(), None
    try:
        try:
            outcome = Methods(runs, functools.cache(suppressor.count)).against(against)
        except DoesNotFitError as error:
            outcome.refuse(f"{error}; compare a smaller batch, or fewer layers")
        except RunFailedError as error:
            failure = error
        reference_failed = failure is not None and runs.failed is reference
        in_reference = runs.trace_reference().findings if reference_failed or runs.reference_may_have_nan else ()
    finally:
        runs.counter.close()
    last = Report() if reference_failed else runs.run_unchanged()
    if failure:
        only_recorded = not (reference_failed or last.program_status or last.findings)
        when = " while it was recorded, though not in its last run" if only_recorded else ""
        outcome.refuse(f"the {'reference' if reference_failed else 'program'} failed{when}: {failure}")
    if runs.gave_nan and not (
        last.findings or in_reference or last.warnings or any(each.entry for each in last.ignored)
    ):
        outcome.unchecked.append(_UNTRACED_NAN)
    findings = _unsuppressed(outcome, suppressor)
    comparison = runs.account(against)
    if not outcome.is_refused:
        comparison = dataclasses.replace(
            comparison,
            compared=summary(outcome.errors),
            identical=outcome.identical,
            widened_error=outcome.widened_error,
            flip=outcome.flip,
            error_after_flip=outcome.error_after_flip,
            curve=outcome.curve,
        )
    found = (*last.findings, *map(_marked_as_references, in_reference), *findings)
    return dataclasses.replace(
        last,
        # A check of training health sees the effect at the step, and a comparison names the line that causes it.
        findings=tuple(sorted(found, key=lambda each: each.cause in health.CAUSES)),
        warnings=tuple(dict.fromkeys((*outcome.warnings, *last.warnings))),
        ignored=(*suppressor.rows(), *last.ignored),
        unchecked=tuple(dict.fromkeys((*outcome.unchecked, *runs.gaps, *last.unchecked))),
        comparison=comparison,
    )


def _unsuppressed(outcome: Outcome, suppressor: Suppressor) -> list[Finding]:
    findings = []
    for finding, place in outcome.findings:
        if suppressor.count(place, finding.origin.op):
            outcome.warnings.append(Note(SUPPRESSED, finding.origin.file, finding.origin.line))
        else:
            findings.append(with_entry(finding, suppressor.project))
    return findings


def _marked_as_references(finding: Finding) -> Finding:
    symptom = dataclasses.replace(finding.symptom, what=f"In the reference: {finding.symptom.what}")
    return dataclasses.replace(finding, symptom=symptom)
