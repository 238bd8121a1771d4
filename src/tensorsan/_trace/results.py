"""The tape of a comparison: a sketch of each result of a run, and of each value that the run gave out."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tensorsan._render.phrases import is_frameworks
from tensorsan._report import Frame, Unchecked
from tensorsan._trace.places import Place, When

Array = np.ndarray[Any, Any]
OUTSIDE = "code outside the framework"
"""The op of a returned array that NumPy or Python computed."""
COLLECTIVES = "c10d.", "_c10d_functional."
SATURATION = (
    "On x86 CPUs without VNNI, ONNX Runtime adds products with int8 weights in 16 bits, where they saturate. "
    "Quantize with reduce_range=True, or with uint8 weights."
)


@dataclass(frozen=True)
class Lane:
    """One more shadow, in which some lines make the rounding errors that they really made, and no other line does."""

    lines: tuple[str, ...]
    """As `line_key` gives them."""
    inverted: bool = False
    """Whether it is every other line that rounds."""

    @functools.cached_property
    def _set(self) -> frozenset[str]:
        return frozenset(self.lines)

    def rounds(self, line: str) -> bool:
        return (line in self._set) != self.inverted


@dataclass(frozen=True)
class Substitute:
    """A quantized layer's result, in place of which the run goes on with the other run's values."""

    result: int
    candidates: tuple[int, ...]
    """The other run's results that may be its counterpart, each computed from one before it."""
    tie: float = 0.0
    """The relative distance under which two of those cannot be told apart. The later one is then taken."""
    earlier: tuple[int, ...] = ()
    """This run's results from which it was made in steps as small as that."""


@dataclass(frozen=True)
class Unrounded:
    """The quantizations that a shadow undoes. The folder has what loaded codes lost, by their fingerprints."""

    lines: tuple[str, ...]
    """Those that round to integers, as `line_key` gives them. Ops that only quantize need not be listed."""
    limits: tuple[tuple[float, int], ...]
    """At which the other program clamps a result of this size. A quantizer's range may end there instead."""
    unpacked: tuple[int, ...] = ()
    """The sizes of the tensors of codes that the program unpacks."""
    clipping: tuple[int, ...] = ()
    rounding: tuple[int, ...] = ()
    """The results whose shadows are clipped, or rounded, after all."""


@dataclass(frozen=True)
class Recording:
    """What a frontend is asked to record of one run."""

    shadow: str | None = None
    """"float32" or "float64": compute each value in that format too. "cpu": compute it on the CPU too."""
    lanes: tuple[Lane, ...] = ()
    """With lanes, only the outputs are recorded."""
    close: bool = False
    """A close look, for pairing with another program. Views, rows and the insides of fused ops are recorded too, and
    the program is given its shadow's choices and numbers, so that no near tie sends the two programs apart."""
    eager: bool = False
    """Whether compiled code runs op by op. It always does under a shadow."""
    kernels: bool = False
    """Whether each kernel of compiled code is recorded, and not only the whole call."""
    rounded: tuple[tuple[int, str], ...] = ()
    """The fingerprints of inputs that the other program has in a narrower format, each with that format. Their
    shadows start from the rounded values, so that both start alike."""
    steps: int | None = None
    """The run ends after this many optimizer steps."""
    folder: str = ""
    """Where one run leaves values for another."""
    kept: tuple[int, ...] = ()
    """The results whose values it leaves there."""
    substitutes: tuple[Substitute, ...] = ()
    unrounded: Unrounded | None = None


class EndOfRecording(SystemExit):
    """Raised into the program when the rest of its run is not wanted."""


class DoesNotFitError(Exception):
    """There is no memory left for a shadow."""


class Kind(enum.IntEnum):
    INPUT = enum.auto()
    """No recorded op made it: data, a constant, or a weight that is older than the recording."""
    UNINITIALIZED = enum.auto()
    RANDOM = enum.auto()
    VIEW = enum.auto()
    MOVE = enum.auto()
    """It copies, casts or picks among its operands' values."""
    COMPUTE = enum.auto()
    CHOICE = enum.auto()
    """Indices that rank or sample floats."""
    KERNEL = enum.auto()
    """Several ops that a compiler fused."""


class Result(NamedTuple):
    """One tensor that an op made or wrote. Its id is its position on the tape, and its parents come before it."""

    op: str
    kind: Kind
    place: Place
    when: When
    parents: tuple[int, ...]
    """In the order of the op's operands."""
    shape: tuple[int, ...]
    dtype: str
    arguments: tuple[object, ...]
    """The op's other arguments, as plain numbers, strings and tuples."""
    epsilon: float
    """That of the format to which it rounds; 0 for integers."""
    sketch: int
    """A position in `ResultTape.sketches`."""
    wide: int
    """That of its shadow's sketch, or `sketch` again if it has none."""


class Output(NamedTuple):
    """A value that the verdict is about."""

    kind: str
    """"value" (it left the framework), "loss", "gradient", "update", or "scores" (a choice among them flipped)."""
    how: str
    """For a value, as in "printed" or "returned"; otherwise the weight's name, if any."""
    result: int
    """-1 if results were not recorded."""
    place: Place
    when: When
    shape: tuple[int, ...]
    dtype: str
    sketches: tuple[int, ...]
    """The real value's, then its shadow's, then one for each lane."""
    before: tuple[int, ...] = ()
    """For an update: the same for the weight before the first step, which is subtracted."""
    scale: float = 1.0
    """By which its sketches are too large, as by a loss scale."""
    fill: float | None = None
    """The value with which some of its elements are masked."""
    weight: int = -1
    """For a gradient or an update: the sketch of the weight before its first step, if that is known."""
    handed: int = -1
    """The sketch of what Python got, if a close look gave it the shadow's values."""
    alignment: float | None = None
    """For a gradient that no optimizer takes, in a close look: its inner product with the weight."""


class Trend(NamedTuple):
    """How much of one pattern there is in the error of a result."""

    pattern: str
    """"scale", "shift", or a small step that led to it: "own step" or "their step"."""
    result: int
    """That of the step, in its run."""
    slope: float
    standard_error: float
    size: float
    """That of the pattern, relative to the values."""


class Substituted(NamedTuple):
    """How a result differed from the other run's values, which replaced it."""

    theirs: int
    error: float
    trends: tuple[Trend, ...]


class Span(NamedTuple):
    """How a quantizer's range fits the values that it was given."""

    used: float
    """The share of the range that they span."""
    steps: float
    """In the whole range."""
    error: float
    """What rounding costs them."""


class Flip(NamedTuple):
    """A choice that fell otherwise in the shadow."""

    op: str
    place: Place
    when: When
    flipped: int
    size: int


class Rounding(NamedTuple):
    """An op that rounds, standing for its line. The figures are measured only where a lane has just a few lines."""

    op: str
    place: Place
    when: When
    dtype: str
    error: float = 0.0
    """Its relative distance from the same op in the shadow's format, on the same operands. Inf if it overflowed."""
    max_abs: float = 0.0
    flushed: float = 0.0
    """The share of its non-zero results that were below the format's smallest normal number."""
    order: int = 0
    """Among the run's ops."""


class WrittenArray(NamedTuple):
    counts: tuple[int, int]
    """Of its elements, and of those that are not finite."""
    epsilon: float
    sums: Array


class Written(NamedTuple):
    """What a run wrote to one file."""

    name: str
    text: str
    arrays: tuple[WrittenArray, ...] = ()
    checksum: int = 0
    """Of the bytes that could be read as neither."""


@dataclass
class ResultTape:
    results: list[Result] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    sketches: Array = field(default_factory=lambda: np.empty(0))
    rows: dict[int, Array] = field(default_factory=dict)
    """For small results in a close look: three projections of each row along the last axis."""
    weights: dict[int, str] = field(default_factory=dict)
    """The results that are weights, buffers or initializers, with their names where known."""
    coarse: dict[int, float] = field(default_factory=dict)
    """The relative size of a rounding that the shadow could not undo, as in quantization or a custom kernel."""
    opened: set[int] = field(default_factory=set)
    """The inputs that hold the codes of a kernel's packed weights, which may be floats."""
    substituted: dict[int, Substituted] = field(default_factory=dict)
    miscomputed: dict[int, float] = field(default_factory=dict)
    """The results of integer kernels that are further from their formula than rounding explains, with the error."""
    is_unrounded: bool = False
    """Whether the shadow could follow all codes that it was asked not to round."""
    restored: set[int] = field(default_factory=set)
    """The fingerprints of the loaded codes whose shadows got back what rounding took."""
    spans: dict[int, Span] = field(default_factory=dict)
    """For each result of a quantizer that it has undone, and whose range is known."""
    clipping: list[int] = field(default_factory=list)
    """The clamps of codes that it has skipped, although they may stand for a clamp or a ReLU of the other program."""
    kept_in: str = ""
    """The folder in which the run left the values that it was asked to keep."""
    unclipped: list[tuple[int, int]] = field(default_factory=list)
    """For each clipping of codes that it has undone: the result, and the sketch of its real values without that."""
    fused: dict[int, tuple[Place, ...]] = field(default_factory=dict)
    """For a kernel's result: the places of the ops that it fuses."""
    lines: dict[str, Rounding] = field(default_factory=dict)
    """Under a shadow: each line that rounds more coarsely than the shadow does, in order, with its worst op."""
    margins: dict[int, float] = field(default_factory=dict)
    """For a choice in a close look: the least gap between two scores that decides it, as a share of the largest."""
    flips: list[Flip] = field(default_factory=list)
    steered: bool = False
    """Whether a close look gave the program an integer or a boolean other than its own."""
    gaps: list[Unchecked] = field(default_factory=list)
    failure: str | None = None
    """Why the recording was given up, as when the shadow does not fit."""
    shadow_bytes: int = 0
    """The most memory that one shadow held."""
    spare_bytes: int = 0
    """The least memory that was left beside it."""
    rank: int | None = None
    skipped_steps: int = 0
    """How many steps a loss scaler would have skipped, had a close look not given it the shadow's gradients."""
    is_ordered: bool = True
    """False if several processes gave out the outputs, in no fixed order."""
    printed: str = ""
    logged: str = ""
    """What the run wrote to stdout and to stderr."""
    written: list[Written] = field(default_factory=list)

    @functools.cached_property
    def is_in_float64(self) -> bool:
        """Whether the finished run computed in no narrower format."""
        return not any(result.epsilon > 1e-10 and result.kind is not Kind.INPUT for result in self.results)

    def sketches_of(self, output: Output) -> Array:
        """One for each of `output.sketches`. An update has only its sums and total, and an estimated norm."""
        found = self.sketches[list(output.sketches)]
        if output.before:
            before = self.sketches[list(output.before)]
            found["sums"] -= before["sums"]
            found["total"] -= before["total"]
            found["fingerprint"] -= before["fingerprint"]
            found["squares"] = np.square(found["sums"]).sum(-1)
        if output.scale != 1:
            found["sums"] /= output.scale
            found["total"] /= output.scale
            found["magnitude"] /= output.scale
            found["squares"] = np.square(found["sums"]).sum(-1)
        return found


def own_frame(place: Place) -> Frame | None:
    """The innermost line that is not the framework's. In a library's model it says more than the user's."""
    return next((frame for frame in reversed(place.frames) if frame.user or not is_frameworks(frame)), place.line)


def line_key(place: Place, when: When) -> str:
    """Names a line in every run of a program: the user's, the library's beneath it, a node and the direction."""
    lines = (f"{frame.file}:{frame.line}" for frame in (place.line, own_frame(place)) if frame)
    return "|".join((*lines, place.node or "", "backward" if when.phase == "backward" else ""))
