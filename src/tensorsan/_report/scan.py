"""What a scan adds to a report, beside its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True)
class Checkpoint:
    """One of the checkpoints in a folder of them."""

    path: str
    step: int | None
    verdict: str
    """That of a report, or "diverging" for finite weights that have run away."""
    cause: str | None = None
    """With findings, the cause of the gravest."""


@dataclass(frozen=True)
class Scan:
    """What was read. `checkpoints` is in the order of their steps, and `resume_from` is the last healthy one."""

    files: int = 0
    bytes: int = 0
    checkpoints: tuple[Checkpoint, ...] = ()
    resume_from: str | None = None
    filtered: int = 0
    """How many tensors `include` and `exclude` left out."""
    passed_over: tuple[str, ...] = ()
    """Files that are no checkpoints, such as a README."""
    zero_weights: int = 0
    """How many weight matrices are all zero and no finding, since a layer may start so."""


def last_healthy(run: Sequence[Checkpoint]) -> str | None:
    """Files that share a step, such as a model and its optimizer, are only healthy together."""
    steps = [list(group) for _, group in groupby(run, key=lambda checkpoint: checkpoint.step)]
    return next((step[0].path for step in reversed(steps) if all(each.verdict == "clean" for each in step)), None)
