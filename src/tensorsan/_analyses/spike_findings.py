"""The findings for a spike, and what its history alone says of its cause."""

from __future__ import annotations

import dataclasses
import time
from typing import NamedTuple

from tensorsan._analyses.growth import Growth, lunge, restless_move, was_rising
from tensorsan._analyses.peaks import Peaks
from tensorsan._analyses.spikes import Spike
from tensorsan._report import Finding, Origin, Symptom
from tensorsan._trace.places import Place, line_of

CAUSES = "bad_batch", "changed_data"
"""Those that only a spike has. It may also be a `divergence`."""

_FIGURES = {"loss": "the loss", "gradient": "the largest gradient", "norm": "the gradients' norm"}
_POINTS_SHOWN = 6
_FIXES = {
    "bad_batch": 'Mend or drop those samples where they are loaded. ts.guard with on_fault="skip" drops such a batch, '
    "and dump= keeps it.",
    "changed_data": "If the data is meant to change here, scale it like the earlier data, or warm the learning rate up "
    "again. Otherwise mend the loader.",
    "divergence": "Lower the learning rate or lengthen its warm-up, and resume from before the rise. Skipping batches "
    "does not help.",
}
_KEEPS_COMING = (
    "Such steps keep coming, and nothing rose before them. That points to a change of the data, though a learning rate "
    "that is too high can look the same."
)
_AFTER_BAD_BATCH = (
    "Mend or drop the batch of step {step}, and resume from before it. "
    'ts.guard with on_fault="skip" drops such a batch before the update, and dump= keeps it.'
)


class Diagnosis(NamedTuple):
    cause: str
    why: str
    """The sentences that give the reason."""


def diagnosis_from_history(spike: Spike, peaks: Peaks | None = None) -> Diagnosis:
    if peaks and (why := wild_update(spike, peaks)):
        return Diagnosis("divergence", why)
    if was_rising(spike.curve):
        return Diagnosis("divergence", "It was already rising in the steps before.")
    if spike.persists:
        return Diagnosis("changed_data", _KEEPS_COMING)
    return Diagnosis("bad_batch", "The steps before it were calm, so the batch is the likely cause.")


def wild_update(spike: Spike, peaks: Peaks) -> str | None:
    """Say so if an update before the spike was large enough to have caused it."""
    moves = peaks.moves()
    if times := lunge(moves, spike.step, spike.times):
        return f"The last update moved the weights {times:,.0f} times as far as is usual."
    if share := restless_move(moves, spike.step):
        return f"A recent update moved the weights by {share:,.0%} of their size."
    return None


def blame_data(spike: Spike, why: str) -> Diagnosis:
    if not spike.persists:
        return Diagnosis("bad_batch", why)
    return Diagnosis("changed_data", f"{why} Such steps keep coming, so they are taken for a change of the data.")


def finding_from_history(spike: Spike, place: Place, peaks: Peaks | None = None) -> Finding:
    """Skipping the step helps only if the cause is `bad_batch`."""
    return finding_of(spike, place, diagnosis_from_history(spike, peaks))


def finding_of(spike: Spike, place: Place, diagnosis: Diagnosis) -> Finding:
    """`place` is that of the update."""
    figure, (file, line) = _FIGURES[spike.figure], line_of(place)
    source = place.line.source if place.line else ""
    size = f"At step {spike.step} {figure} is {spike.value:.3g}, and healthy steps had at most {spike.usual:.3g}."
    return Finding(
        Origin(file, line, step=spike.step),
        diagnosis.cause,
        f"{size} {diagnosis.why}",
        _FIXES[diagnosis.cause],
        Symptom("spike", f"A spike in {figure}", file, line, source, step=spike.step),
        stack=(place.line,) if place.line else (),
        growth=spike.curve[-_POINTS_SHOWN:],
        time=time.time(),
    )


def after_bad_batch(finding: Finding, growth: Growth) -> Finding:
    """Blame a later overflow or spike on the batch that set the growth off."""
    (_, low), (step, high) = growth.curve[:2]
    # The replay of one step sees the growth, and not how it began.
    own = "" if finding.cause == "divergence" and finding.symptom.kind != "spike" else finding.explanation
    why = (
        f"The batch of step {step} wrecked the run: {growth.what} leapt from {low:.3g} to {high:.3g} in that one step, "
        "on weights that had moved no more than usual, and never came back."
    )
    return dataclasses.replace(
        finding,
        cause="bad_batch",
        explanation=f"{why} {own}".strip(),
        fix=_AFTER_BAD_BATCH.format(step=step),
        chain=tuple(link for link in finding.chain if link.role != "wrote"),
        growth=growth.thinned(),
    )
