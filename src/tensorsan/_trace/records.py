"""The records of a tape: frozen facts about a run, which a frontend emits and any analysis can take."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tensorsan._trace.input_records import InputSource
from tensorsan._trace.inspector import Inspector
from tensorsan._trace.ops import Rule
from tensorsan._trace.places import Place, When
from tensorsan._trace.values import DATA, Value

V_co = TypeVar("V_co", bound=Value, covariant=True)


@dataclass(frozen=True)
class Record:
    """Its fields hold only what `tape_file.py` can save."""


class ExternalWrite(NamedTuple, Generic[V_co]):
    """What wrote memory that no recorded op has written."""

    op: str
    place: Place
    when: When
    cause: str
    inputs: tuple[V_co, ...] = ()
    uncertain: str | None = None
    rerun: str | None = None
    remote: bool = False
    """Whether it is another rank, which reports its own accidents."""
    of_nan: ExternalWrite[V_co] | None = None
    """What is blamed instead, if what was written is NaN."""
    python_numbers: bool = False
    """Whether it wrote Python numbers, among which an Inf is more often a bound than data."""
    source: InputSource | None = None
    """For input: the shape of its damage, and what NumPy or pandas can tell of its past."""


class FusedKernel(NamedTuple):
    """A compiler's kernel, which computes several ops at once."""

    name: str
    candidates: str | None = None
    """The lines and ops of which any may have made the value, if that is not known."""
    differs: str | None = None
    """If the same ops give finite values eagerly: "fma" or "float32" for the rounding that does not, or "unknown"."""


@dataclass(frozen=True)
class Op(Record, Generic[V_co]):
    """An op that has run, or a recount of memory. All of its values have been counted."""

    name: str
    rule: Rule
    place: Place
    when: When
    inputs: Sequence[V_co]
    """For a recount: the values that the tape last saw written to that memory, newest first."""
    outputs: Sequence[V_co]
    scalars: Sequence[float] = ()
    basis: int = DATA
    learned: bool = False
    """Whether an operand depends on trainable weights."""
    differentiated: bool = False
    """Whether a gradient will be taken through it."""
    writer: ExternalWrite[V_co] | None = None
    """For a recount: what wrote whatever the inputs do not explain."""
    rerun: str | None = None
    """The option with which another run would show more of it."""
    setting: tuple[str, Place] | None = None
    """For an optimizer's op: a setting that is not finite, and where it comes from."""
    reciprocals: V_co | None = None
    """For a fused norm with a huge operand: the factors by which it scaled its rows."""
    inspector: Inspector | None = None
    """None where the op's tensors are gone. It may be used only while the record is being handed out."""
    kernel: FusedKernel | None = None


class UseKind(enum.Enum):
    READ = enum.auto()
    """The program's Python code gets the numbers."""
    EXPORT = enum.auto()
    """It is saved, or shared with another library."""
    TO_NUMPY = enum.auto()
    """It is shared with NumPy, which may hand it back."""
    UNUSED = enum.auto()
    """It outlives the trace, and nothing has read it."""
    STATE = enum.auto()
    """It stays in the model, as a weight, a buffer or a gradient."""
    CHECKED = enum.auto()
    """A check has found it not finite."""
    GUARDED = enum.auto()
    """A guard has found it not finite, so no loss scaler will skip the step."""
    VALIDATED = enum.auto()
    """An op that takes no NaN is about to run on it."""
    FACTORISED = enum.auto()
    """The same, for an op whose error the program can catch on every device."""
    RAISED = enum.auto()
    """An op has raised an error on it."""


@dataclass(frozen=True)
class Use(Record):
    """The program does something with values in which a non-finite one may do harm."""

    kind: UseKind
    values: Sequence[Value]
    how: str
    """The words that follow "NaN" in the symptom, or the op's name if it validated or raised."""
    place: Place
    when: When
    symptom: str = "read"
    """For state and checks: the kind of the symptom in a report."""
    answer: bool | None = None
    """What the program read, if it is a single boolean."""
    inspector: Inspector | None = None
    """Its results are the values."""


@dataclass(frozen=True)
class Backward(Record):
    """A backward pass starts from this value."""

    root: Value
    place: Place
    when: When
    scaled: bool
    """Whether a loss scaler has scaled it."""
    clock: int
    """Counts steps, or passes where there are no steps."""
    trains: bool = True


@dataclass(frozen=True)
class Optimizers(Record):
    """The numbers of the optimizers that now exist."""

    alive: Sequence[int]


@dataclass(frozen=True)
class Step(Record):
    """An optimizer has taken a step."""

    when: When
    optimizer: int | None
    largest_weight: float
    idle: bool = False
    """Whether it changed no weight."""


@dataclass(frozen=True)
class ScalerStep(Record):
    """A loss scaler has taken an optimizer's step, or skipped it."""

    optimizer: int
    place: Place
    when: When


@dataclass(frozen=True)
class LayerPeaks(Record):
    """The largest magnitude of each weight or gradient after a step. It is NaN or Inf if any value was."""

    kind: str
    step: int
    names: Sequence[str]
    peaks: Sequence[float]


@dataclass(frozen=True)
class Received(Record):
    """A non-finite value has come from another process, with what `Session.pack` gave for it there."""

    value: Value
    packed: Sequence[bytes]
    when: When | None
    """Given if it is a batch from a data loader's worker, whose own steps mean nothing here."""


@dataclass(frozen=True)
class Gap(Record):
    """Something computed that was not seen."""

    what: str
    why: str


@dataclass(frozen=True)
class Forked(Record):
    """The tape goes on in a child process, which has a report of its own."""


@dataclass(frozen=True)
class End(Record):
    steps: int = 0
    failed: bool = False
    """Whether the program ended with an error."""
    has_optimizer: bool = False


@dataclass(frozen=True)
class Program(Record):
    """What is known of the program as a whole. It is slow to find, so it is emitted only to have findings worded."""

    has_optimizer: bool = False
    optimizer_place: Place | None = None
    rank: int | None = None
    optimizer: str | None = None
    """The name of its optimizers' class, if they have just one."""
