"""Explains a spike: one bad batch, or weights that have gone astray."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.nn import Module

from tensorsan._analyses.peaks import Peaks
from tensorsan._analyses.spike_findings import finding_from_history
from tensorsan._analyses.spikes import Spike
from tensorsan._guard.torch.model_calls import ModelCall
from tensorsan._report import Finding
from tensorsan._trace.places import Place
from tensorsan._views.pytrees import Leaves


class Evidence(NamedTuple):
    step: int
    place: Place
    """The line of the update."""
    batch: Leaves
    """The step function's arguments, or the model's inputs in a plain loop."""
    calls: Sequence[ModelCall]
    earlier_calls: Sequence[ModelCall]
    """Those of the last healthy step."""
    models: Mapping[str, Module]
    """By the prefix of their parameters' names."""
    peaks: Peaks
    may_run: bool
    """False when a forward pass needs the other ranks."""


class Explanation(NamedTuple):
    finding: Finding
    blames_batch: bool
    """Whether skipping the step would help."""


def explain(spike: Spike, evidence: Evidence) -> Explanation:
    """Call it before the update. It runs only forward passes; the caller restores the buffers and the random state."""
    return Explanation(finding_from_history(spike, evidence.place), not spike.persists)
