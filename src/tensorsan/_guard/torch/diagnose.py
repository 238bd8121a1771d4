"""From a step that went bad to the report that every rank gives."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tensorsan._analyses.peaks import Peaks
from tensorsan._guard.torch import dump, findings
from tensorsan._guard.torch.ranks import Ranks
from tensorsan._guard.torch.replay import Outcome, worth
from tensorsan._guard.torch.step import Step
from tensorsan._guard.torch.step_check import Verdict
from tensorsan._report import Finding, Note, Report
from tensorsan._trace.places import Place

_MID_UPDATE = Note("the weights are harmed: the optimizer had moved them when its closure went bad")


class StepContext(NamedTuple):
    """What the guard knows beyond the step itself."""

    ranks: Ranks
    peaks: Peaks
    place: Place
    number: int
    earlier_calls: int
    collapse: str | None
    updates: list[findings.Update]
    dump: Path | None


def diagnose(step: Step, context: StepContext, replay: Callable[[Finding], Outcome]) -> Report | None:
    """None if the values turn out to be harmless. `replay` is given a finding that has only the symptom."""
    ranks = context.ranks
    harmed = [bad for bad in step.bad if bad.kind == "weight"]
    number = context.number if step.watched.optimizers else None
    blank = findings.blank(harmed or step.bad, context.place, number, context.collapse)
    rows = tuple(map(findings.row_of, step.bad))
    # The bad gradients are as large as the model, and the replay needs their room.
    step.bad = [bad._replace(tensor=bad.tensor.new_empty(0)) if bad.kind == "gradient" else bad for bad in step.bad]
    if step.verdict is Verdict.HARMED:
        own = findings.explained(blank, "elsewhere")
        if harmed:
            own = findings.harmed(blank, harmed[0], context.updates, undone=not step.is_harmed_for_good())
        outcome = Outcome((own,))
    else:
        outcome = replay(blank)
    if not outcome.findings:
        return None
    *earlier, fault = outcome.findings
    if context.collapse:
        fault = dataclasses.replace(fault, symptom=blank.symptom)
    growth = context.peaks.first_to_grow()
    *earlier, fault = (findings.with_growth(each, growth) for each in (*earlier, fault))
    report = dataclasses.replace(
        outcome.traced,
        findings=(*earlier, fault),
        warnings=(*_notes(step, ranks, fault), *outcome.traced.warnings),
        tensors=rows,
        magnitudes=context.peaks.magnitudes(),
    )
    report, is_own = ranks.best(worth(fault, bool(rows)), report)
    fill = functools.partial(dump.fill, batch=step.batch, random=step.random, finding=fault, call=outcome.origin_call)
    return dump.write_on_one_rank(ranks, is_own, context.dump, report, context.number, fill)


def _notes(step: Step, ranks: Ranks, finding: Finding) -> Iterator[Note]:
    if (births := ranks.total(worth(finding, False) > 0)) > 1:
        yield Note(f"bad values were born on {births} of {ranks.size} ranks; this is the first of them")
    if step.has_moved_for_good:
        yield _MID_UPDATE
    if step.call.updates:
        yield Note("the step had made an update before it went bad, and that one stays")
