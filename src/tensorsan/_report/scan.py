"""What a scan adds to a report, beside its tensors."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Checkpoint:
    """One of the checkpoints in a folder of them."""

    path: str
    step: int | None
    verdict: str


@dataclass(frozen=True)
class Scan:
    """What was read. `checkpoints` is in the order of their steps, and `resume_from` is the last healthy one."""

    files: int = 0
    bytes: int = 0
    checkpoints: tuple[Checkpoint, ...] = ()
    resume_from: str | None = None
