"""What `assess` needs of a model, whatever its framework, and how far a run lies from float32."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorsan._analyses.ranges import LEAST_MASK, MARGIN, Ranges
from tensorsan._report import Finding, Note, Origin, Report, Unchecked

Outputs = Sequence[np.ndarray[Any, Any]]
Keep = frozenset[str]


class Run(NamedTuple):
    report: Report
    outputs: Outputs | None
    """None if the run did not end."""


class Subject(Protocol):
    """A float32 model with its batches, which go by number. Its parts are nodes or modules."""

    ranges: Ranges
    conversion: str
    unit: str
    batches: Sequence[Any]

    def measure(self, batch: int) -> Outputs:
        """Run a batch in float32, and add it to the ranges. This comes first, for every batch."""

    def run(self, batch: int, keep: Keep | None) -> Run:
        """Run the conversion under blame, or with None the model as it is."""

    def compare_with_float32(self, batch: int) -> Iterable[Finding]:
        """What `compare` finds in the model with everything converted."""

    def without_margin(self, batches: Sequence[int]) -> Keep:
        """The parts whose values come too near the limit."""

    def wide_layers(self) -> Collection[tuple[str, str]]:
        """The name and op of each layer whose results are float32 even with everything converted."""

    def parts(self) -> dict[str, int]:
        """Each part that could be kept, and how many parts keeping it covers, itself included."""

    def listed(self, keep: Keep) -> tuple[str, ...]:
        """The kept parts, in the order in which they run."""

    def is_kept(self, name: str, keep: Keep) -> bool: ...

    def origin_in(self, part: str) -> Origin: ...

    def share_converted(self, keep: Keep) -> float | None: ...

    def notes(self) -> Sequence[Note]: ...

    def unchecked(self) -> Sequence[Unchecked]:
        """The parts of the results that could not be compared."""


def is_finite(output: np.ndarray[Any, Any]) -> bool:
    return output.dtype.kind in "OSU" or bool(np.isfinite(output).all())


def error_of(outputs: Outputs | None, reference: Outputs, limit: float) -> float:
    """The relative L2 error of the worst output. For integers it is the share that differ."""
    if outputs is None or [each.shape for each in outputs] != [each.shape for each in reference]:
        return math.inf
    return max((_error(got, right, limit) for got, right in zip(outputs, reference, strict=True)), default=0.0)


def _error(got: np.ndarray[Any, Any], right: np.ndarray[Any, Any], limit: float) -> float:
    if right.dtype.kind in "biuOSU":
        return float(np.mean(got != right)) if right.size else 0.0
    wide = np.complex128 if right.dtype.kind == "c" else np.float64
    got, right = got.astype(wide), right.astype(wide)
    masked = (right <= -LEAST_MASK) & (got <= -limit / MARGIN) & (right == right.min(initial=0))
    alike = masked | (np.isnan(got) & np.isnan(right)) | (np.isinf(right) & (got == right))
    got, right = got[~alike], right[~alike]
    if not (np.isfinite(got).all() and np.isfinite(right).all()):
        return math.inf
    distance, length = float(np.linalg.norm(got - right)), float(np.linalg.norm(right))
    return distance / length if length else distance
