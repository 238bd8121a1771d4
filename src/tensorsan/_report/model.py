"""A report and its parts: frozen dataclasses that mirror the JSON."""

from __future__ import annotations

from dataclasses import dataclass

from tensorsan._report.comparison import Difference


@dataclass(frozen=True)
class Frame:
    """One line of a Python stack. The text is saved, so a report reads the same on another machine."""

    file: str
    line: int
    function: str = ""
    source: str = ""
    user: bool = True


@dataclass(frozen=True)
class Origin:
    """Where a value was born. `file` and `line` are the innermost frame of the user's own code."""

    file: str | None = None
    line: int | None = None
    op: str | None = None
    module: str | None = None
    phase: str | None = None
    step: int | None = None
    rank: int | None = None
    node: str | None = None
    tensor: str | None = None
    function: str | None = None
    """The framework's function of which `op` is one part, such as `F.normalize` or `AdamW.step`."""


@dataclass(frozen=True)
class Values:
    """What one tensor held. `first_bad` is the index of its first NaN or Inf."""

    dtype: str
    shape: tuple[int, ...]
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    max_abs: float | None = None
    first_bad: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Damage:
    """Where a tensor's non-finite values lie: a coarse grid, its leading axes as rows and its last as columns."""

    shape: tuple[int, ...]
    cells: tuple[tuple[float, ...], ...]
    """The share of each cell's values that are NaN or Inf."""


@dataclass(frozen=True)
class Magnitudes:
    """The largest magnitude of each layer's `what` ("gradient" or "weight") at each of some steps."""

    what: str
    layers: tuple[str, ...]
    steps: tuple[int, ...]
    values: tuple[tuple[float | None, ...], ...]
    """A row for each layer, with an entry for each step. It is NaN or Inf if any value was, and None if not counted."""


@dataclass(frozen=True)
class Link:
    """One op that matters to a finding, and what it did to the value.

    `role` is "wrote" (the deliberate value that the origin misused), "born", "changed" (Inf became NaN, or the
    value spread), "discarded", "absorbed" or "passed". `skipped` counts the ops after it that only passed it on.
    """

    role: str
    what: str
    op: str | None = None
    file: str | None = None
    line: int | None = None
    source: str = ""
    module: str | None = None
    phase: str | None = None
    step: int | None = None
    values: Values | None = None
    skipped: int = 0
    node: str | None = None
    function: str | None = None


@dataclass(frozen=True)
class Symptom:
    """Where a value did harm. `what` opens the headline, such as "NaN in the loss"."""

    kind: str = ""
    what: str = ""
    file: str | None = None
    line: int | None = None
    source: str = ""
    module: str | None = None
    step: int | None = None


@dataclass(frozen=True)
class Finding:
    """An origin with its cause, its chain to the symptom, and a fix."""

    origin: Origin
    cause: str
    explanation: str
    fix: str
    symptom: Symptom = Symptom()
    chain: tuple[Link, ...] = ()
    stack: tuple[Frame, ...] = ()
    """The stack at the origin, outermost first."""
    values: Values | None = None
    """The output of the origin's op."""
    operands: tuple[Values, ...] = ()
    evidence: str | None = None
    """The operands at the first bad index, such as "0 / 0 at [3, 3]", when they were still at hand."""
    damage: Damage | None = None
    """Where the bad values lay in the origin's output, when it was still at hand."""
    growth: tuple[tuple[int, float], ...] = ()
    """For a divergence: (step, largest magnitude) at the origin."""
    uncertain: str | None = None
    """Why the true origin may lie elsewhere."""
    rerun: str | None = None
    """The flag of `tensorsan run` that would tell more; `run` turns it into the whole command."""
    time: float | None = None
    """When the symptom was seen, in seconds since the epoch. It orders the findings of several processes."""
    entry: str | None = None
    """The entry of `[tool.tensorsan] ignore` that would suppress it."""
    difference: Difference | None = None
    """For a finding of `compare`."""


@dataclass(frozen=True)
class Run:
    """What was run, where and when."""

    command: str = ""
    date: str = ""
    """When the report was made, as local time with its offset."""
    versions: tuple[str, ...] = ()
    """Such as "torch 2.11.0"."""
    device: str = ""


@dataclass(frozen=True)
class Note:
    """A warning: worth a look, and no change of exit status."""

    what: str
    file: str | None = None
    line: int | None = None
    tensor: str | None = None


@dataclass(frozen=True)
class Ignored:
    """The births on one line that did no harm, or that were suppressed."""

    file: str | None
    line: int | None
    op: str | None
    reason: str
    count: int = 1
    module: str | None = None
    node: str | None = None
    entry: str | None = None
    """The ignore pattern that suppressed them, as it was written."""


TRACER_FAILED = "the tracer failed on it"
"""How the reason starts for a part that went unchecked by tensorsan's own fault."""


@dataclass(frozen=True)
class Unchecked:
    """Something that was not checked, and so is not known to be clean."""

    what: str
    why: str


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a scanned file, with its census."""

    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int = 0
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    zero: int = 0
    subnormal: int = 0
    at_max: int = 0
    max_abs: float = 0.0
    first_bad: tuple[int, ...] | None = None
    finite: bool = True
