"""What a source records: places in the program, the values that tensors hold, and the ops between them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorsan._report import Frame, Values
from tensorsan._trace.inspector import Array, Inspector, Layout
from tensorsan._trace.ops import Rule
from tensorsan.formats import FORMATS, Format

if TYPE_CHECKING:
    from tensorsan._analyses.blame.taints import Flag, Taint
    from tensorsan._census import Counts

UNKNOWN = -1
"""A count or an index of a census that was derived from other censuses. Its magnitude is then an upper bound."""

UNCOUNTED: Counts = (0, 0, 0, UNKNOWN, UNKNOWN, UNKNOWN, 0.0, UNKNOWN)

NAN, POSINF, NEGINF = 1, 2, 4
INF = POSINF | NEGINF

# A value's basis: what it was computed from. That is any data, or only constants and integers, or only constants and
# booleans. The least among an op's operands passes to its outputs.
DATA, NUMBERS, MASKS = 0, 1, 2

NARROW = frozenset(format.name for format in FORMATS if format.is_float and format.max < 1e30)
"""The formats whose range falls far short of float32's, so that ordinary numbers overflow or vanish in them."""


class Place:
    """Somewhere in a program. A source makes one for each distinct stack, and reuses it."""

    deliberate = False
    """Whether it lies inside `ts.ignore`."""
    derives: str | None = None
    """For the place of a derivative: the forward op."""
    node: str | None = None
    """For a place in a graph, which may have no stack at all: the node's name."""

    @functools.cached_property
    def frames(self) -> tuple[Frame, ...]:
        """The stack, outermost first."""
        return self.read_frames()

    @functools.cached_property
    def line(self) -> Frame | None:
        """The innermost frame of the user's own code, or else the innermost of all."""
        return next((frame for frame in reversed(self.frames) if frame.user), self.frames[-1] if self.frames else None)

    def read_frames(self) -> tuple[Frame, ...]:
        return ()

    def module(self) -> str | None:
        """The dotted path of the innermost module. It may be slow to find."""
        return None

    def parameter_with(self, taint: Taint) -> str | None:
        """The name of a parameter of that module which holds the taint's value."""
        return None

    def __reduce__(self) -> tuple[type[Place], tuple[object, ...]]:
        return SavedPlace, (self.frames, self.module(), self.deliberate)


class SavedPlace(Place):
    """A place in another process."""

    def __init__(self, frames: tuple[Frame, ...], module: str | None = None, deliberate: bool = False) -> None:
        self.frames, self._module, self.deliberate = frames, module, deliberate

    def module(self) -> str | None:
        return self._module


class When(NamedTuple):
    phase: str
    step: int
    """Optimizer steps attempted so far."""
    derivative: bool = False
    """Whether the framework's own formula for a derivative is running."""


class Value:
    """What one tensor held at one time. It refers to no tensor and to no earlier value, so the tape stays bounded."""

    # fmt: off
    __slots__ = (
        "basis",
        "counted",
        "counts",
        "device",
        "dtype",
        "factor",
        "finite",
        "flags",
        "format",
        "layout",
        "lost_epsilon",
        "owner",
        "place",
        "shape",
        "size",
        "source",
        "stream",
        "tags",
        "taints",
        "ticket",
        "used",
        "waiting",
        "wide",
    )
    # fmt: on

    device: int | None
    stream: int
    ticket: int
    """Where its census is under way. They are set only while it is `waiting`."""

    def __init__(
        self, owner: object, format: Format | None, shape: Sequence[int], size: int, basis: int, dtype: object = None
    ) -> None:
        self.owner = owner
        self.format = format
        """None for integers and booleans."""
        self.shape = shape
        self.size = size
        self.basis = basis
        self.dtype = dtype
        """The framework's own name for the format, by which a source can match a tensor to its value quickly."""
        self.counts = UNCOUNTED
        """Its census, or UNCOUNTED until that has arrived."""
        self.counted = self.waiting = False
        self.finite = False
        """Known to be finite: False until the census has arrived."""
        self.taints: tuple[Taint, ...] = ()
        self.flags: tuple[Flag, ...] = ()
        self.layout: Layout | None = None
        self.tags: Array | None = None
        """With several origins: for each element, its position in `taints`."""
        self.wide: Array | None = None
        """With an overflow: the values as they are in float64."""
        self.used = False
        """Whether an op or a read has taken its non-finite values."""
        self.source: Value | None = None
        """The value that it is a copy of, until it has that one's census."""
        self.place: Place | None = None
        """Where it was made, once its op has been judged."""
        self.lost_epsilon: tuple[float, Place] | None = None
        self.factor = 1.0
        """For a scalar product: the constant that it was multiplied by, which may be a loss scale."""

    def settle(self, counts: Counts) -> Value:
        self.counts = counts
        self.counted = True
        self.waiting = False
        self.finite = not (counts[0] or counts[1] or counts[2])
        return self

    @property
    def kinds(self) -> int:
        nan, posinf, neginf = self.counts[:3]
        return (NAN if nan else 0) | (POSINF if posinf else 0) | (NEGINF if neginf else 0)

    @property
    def bad(self) -> int:
        return sum(self.counts[:3])

    @property
    def max_abs(self) -> float:
        return self.counts[6]

    @property
    def exact(self) -> bool:
        return self.counts[5] != UNKNOWN

    @property
    def may_hold_zero(self) -> bool:
        return self.counts[3] != 0

    def sample(self) -> Sample:
        return Sample(self.format, tuple(self.shape), self.counts)


class Sample(NamedTuple):
    """A value's census, cut loose from its history."""

    format: Format | None
    shape: tuple[int, ...]
    counts: Counts

    @property
    def first_bad(self) -> tuple[int, ...] | None:
        if self.counts[7] < 0:
            return None
        return tuple(map(int, np.unravel_index(self.counts[7], self.shape))) if self.shape else ()

    def values(self) -> Values:
        nan, posinf, neginf, _, _, at_max, max_abs, _ = self.counts
        name = self.format.name if self.format else "integer"
        return Values(name, self.shape, nan, posinf, neginf, None if at_max == UNKNOWN else max_abs, self.first_bad)


class ExternalWrite(NamedTuple):
    """Who is answerable for memory that no recorded op has written."""

    op: str
    place: Place
    when: When
    cause: str
    inputs: tuple[Value, ...] = ()
    uncertain: str | None = None
    rerun: str | None = None
    remote: bool = False
    """Whether it is another rank, which reports its own accidents."""
    of_nan: ExternalWrite | None = None
    """Who is answerable instead, if what was written is NaN."""
    python_numbers: bool = False
    """Whether it wrote Python numbers, among which an Inf is more often a bound than data."""


class Event:
    """One op. It is judged once the censuses of its outputs have arrived, and then forgotten."""

    complex = False
    writer: ExternalWrite | None = None
    """For a recount: who wrote whatever its inputs, the tape's records of that memory, do not explain."""
    rerun: str | None = None
    inspector: Inspector | None = None
    """Given while the op's tensors are alive, if any of them is not finite."""
    wide_results: Sequence[Array | None] | None = None
    differentiated = False
    """Whether a gradient will be taken through it."""
    setting: tuple[str, Place] | None = None
    """For an optimizer's op: a setting that is not finite, and where it comes from."""

    def __init__(
        self,
        op: str,
        rule: Rule,
        place: Place,
        when: When,
        inputs: Sequence[Value],
        outputs: Sequence[Value] = (),
        scalars: Sequence[float] = (),
        basis: int = DATA,
        learned: bool = False,
    ) -> None:
        self.op = op
        self.rule = rule
        self.place = place
        self.when = when
        self.inputs = inputs
        self.outputs = outputs
        self.scalars = scalars
        self.basis = basis
        self.learned = learned
        """Whether an operand depends on trainable weights."""


def derive_counts(output: Value, inputs: Sequence[Value]) -> Counts:
    """The census of a copy, which holds all of its inputs' values, each equally often."""
    if len(inputs) == 1 and (inputs[0].shape == output.shape or (inputs[0].finite and inputs[0].size == output.size)):
        return inputs[0].counts
    total = sum(value.size for value in inputs)
    nan, posinf, neginf = (
        -(-sum(v.counts[:3][kind] for v in inputs) * output.size // (total or 1)) for kind in range(3)
    )
    zero = UNKNOWN if any(value.may_hold_zero for value in inputs) else 0
    return nan, posinf, neginf, zero, UNKNOWN, UNKNOWN, max((v.max_abs for v in inputs), default=0.0), UNKNOWN


def kind_names(kinds: int) -> str:
    return "NaN" if kinds & NAN else "-Inf" if kinds == NEGINF else "Inf"
