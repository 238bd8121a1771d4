"""The finding for a spike, as far as its history alone tells."""

from __future__ import annotations

import time

from tensorsan._analyses.spikes import Spike
from tensorsan._report import Finding, Origin, Symptom
from tensorsan._trace.places import Place, line_of

FIGURES = {"loss": "the loss", "gradient": "the largest gradient", "norm": "the gradients' norm"}


def finding_from_history(spike: Spike, place: Place) -> Finding:
    """Skipping the step helps only if the cause is `bad_batch`."""
    file, line = line_of(place)
    what = f"A spike in {FIGURES[spike.figure]}"
    symptom = Symptom("spike", what, file, line, place.line.source if place.line else "", step=spike.step)
    why = f"At step {spike.step}, {FIGURES[spike.figure]} is {spike.value:.3g}, after at most {spike.usual:.3g}."
    origin = Origin(file, line, step=spike.step)
    return Finding(origin, "bad_batch", why, "Mend or drop that batch.", symptom, growth=spike.curve, time=time.time())
