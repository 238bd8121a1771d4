"""What one step of a comparison concludes."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from tensorsan._analyses.compare.quantization import Quantization
from tensorsan._render import phrases
from tensorsan._render.op_names import op_label
from tensorsan._report import Finding, Note, Unchecked
from tensorsan._report.comparison import Compared, Computed, ErrorAt
from tensorsan._trace.places import Place
from tensorsan._trace.results import Array, Result, Substitute, own_frame

_MOST_POINTS = 400
CAUSES = "lost_precision", "different_computation", "compiler_mismatch", "nondeterminism"
SUPPRESSED = "a suppressed difference starts here, and hides any other in the values that it reaches"
WHOLE = "the comparison"


@dataclass
class Outcome:
    findings: list[tuple[Finding, Place]] = field(default_factory=list)
    """Each with the place of its origin, which a suppression may match."""
    warnings: list[Note] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    errors: list[tuple[str, float]] = field(default_factory=list)
    """The kind and the error of each output."""
    identical: bool = False
    is_settled: bool = False
    """Whether a closer look could show nothing more."""
    coarse: float = 0.0
    """The coarsest rounding that no shadow undid."""
    hidden: Unchecked | None = None
    """Where that rounding is all that excuses a difference, so that it may hide a fault."""
    substitutes: tuple[Substitute, ...] = ()
    """Where the quantized side would have to go on from the other's values to show such a fault."""
    reference_is_quantized: bool = False
    quantization: Quantization | None = None
    widened_error: float | None = None
    flip: Computed | None = None
    error_after_flip: float | None = None
    curve: tuple[ErrorAt, ...] = ()

    def refuse(self, why: str) -> Outcome:
        self.unchecked.append(Unchecked(WHOLE, why))
        self.is_settled = True
        return self

    @property
    def worst_error(self) -> float:
        return max((error for _, error in self.errors), default=0.0)

    @property
    def is_refused(self) -> bool:
        return any(each.what == WHOLE for each in self.unchecked)


def summary(errors: list[tuple[str, float]]) -> tuple[Compared, ...]:
    by_kind: dict[str, list[float]] = {}
    for kind, error in errors:
        by_kind.setdefault(kind, []).append(error)
    return tuple(Compared(kind, len(each), max(each)) for kind, each in by_kind.items())


def curve_of(
    results: list[Result], shown: Array, errors: Array, noise: Array, origin: int | None
) -> tuple[ErrorAt, ...]:
    """Of the results that are marked as shown. In a long run, the median of each stretch stands for it."""
    positions = np.flatnonzero(shown)
    chosen = {origin} if origin is not None else set()
    for part in np.array_split(positions, min(_MOST_POINTS, len(positions))) if len(positions) else ():
        chosen.add(int(part[np.argsort(errors[part])[len(part) // 2]]))
    return tuple(
        ErrorAt(at, float(min(errors[at], 10)), float(min(noise[at], 10)), _label(results[at]), at == origin)
        for at in sorted(chosen)
    )


def _label(result: Result) -> str:
    frame = own_frame(result.place)
    return phrases.join(
        op_label(result.op), result.place.node or (phrases.place(frame.file, frame.line) if frame else None)
    )
