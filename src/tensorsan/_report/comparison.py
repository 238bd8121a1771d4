"""What `compare` adds to a report. An error is a relative L2 distance, estimated from sketches."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Computed:
    """One result of one of the two runs."""

    op: str | None = None
    file: str | None = None
    line: int | None = None
    source: str = ""
    module: str | None = None
    node: str | None = None
    phase: str | None = None
    step: int | None = None
    dtype: str | None = None
    shape: tuple[int, ...] = ()
    error: float | None = None
    """From its counterpart, if it has one."""


@dataclass(frozen=True)
class Difference:
    """Where two runs part, for one finding."""

    agreed: tuple[Computed, ...] = ()
    """The program's last results that have an equal in the reference."""
    program: tuple[Computed, ...] = ()
    """The lines from there to the first disagreement, which is the last of them."""
    reference: tuple[Computed, ...] = ()
    """The same in the reference."""
    how: str | None = None
    """How the values differ, such as "The program's values are 0.5 times the reference's"."""
    proof: str | None = None


@dataclass(frozen=True)
class Compared:
    """The outputs of one kind: "value", "loss", "gradient" or "update"."""

    kind: str
    count: int
    error: float
    """The worst."""


@dataclass(frozen=True)
class ErrorAt:
    """One point of the error along the program."""

    position: int
    """Among the program's results."""
    error: float
    noise: float
    """The largest error that rounding explains there."""
    label: str = ""
    is_origin: bool = False


@dataclass(frozen=True)
class Comparison:
    against: str
    """One of the words, or the reference's command, name or path."""
    runs: int = 0
    """Of both sides together."""
    compared: tuple[Compared, ...] = ()
    identical: bool = False
    """Whether every output is the same to the bit."""
    widened_error: float | None = None
    """The worst error with both sides computed in `shadow`, if they were."""
    flip: Computed | None = None
    """The first choice that a near tie flipped. The errors are those with that choice held the same."""
    error_after_flip: float | None = None
    """The worst error with each side left to its own choices."""
    curve: tuple[ErrorAt, ...] = ()
    shadow: str | None = None
    """The format or device of the shadow, if one ran."""
    shadow_bytes: int | None = None
    shadow_seconds: float | None = None
    """The longest run with a shadow."""
    plain_seconds: float | None = None
    """The last run, of the unchanged program under the tracer."""
