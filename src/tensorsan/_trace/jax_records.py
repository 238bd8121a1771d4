"""The records that only JAX's frontend emits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorsan._trace.places import When
from tensorsan._trace.records import Op, Record, Use
from tensorsan._trace.values import Value


@dataclass(frozen=True)
class PrimitiveOp(Op[Value]):
    """One of JAX's primitives. Inside a library function such as softmax, `name` is that function's."""

    primitive: str = ""
    iterations: Sequence[int] = ()
    """The iteration of each loop around it, outermost first."""
    recomputed: bool = False
    """Whether remat runs it a second time."""
    adds_gradient: bool = False
    """Whether it adds or subtracts a gradient outside of any derivative, as the update of a weight does."""
    scrubs_nothing: bool = False
    """For a selection: it is no way of replacing bad values, even if its predicate is a test for them."""
    row: int | None = None
    """For a scan's slice of its operand: the index. The inspector then has only that row as the operand."""


@dataclass(frozen=True)
class Constant(Record):
    """A NaN or an Inf that the program wrote is about to be used. It is emitted for each use."""

    write: Op[Value]
    """Its output is the same value for every use of one constant."""


@dataclass(frozen=True)
class SelectedConstant(Constant):
    """A selection uses it, and may only be writing again a value that the program has found."""

    selection: str
    """The name of its op."""
    operand: Value
    """What stands for the constant among the selection's inputs."""
    others: Sequence[Value]
    """The selection's inputs that are no such constants."""


@dataclass(frozen=True)
class NamedInput(Op[Value]):
    """The first count of a non-finite array that is one of the call's arguments, or that its closure holds."""

    path: str = ""
    is_weight: bool = False


@dataclass(frozen=True)
class Reentry(Record):
    """An array that is new to the tape has just the bad values of an earlier one, which NumPy may have copied."""

    value: Value
    earlier: Value


@dataclass(frozen=True)
class BranchUse(Use):
    """A `cond`, a `while_loop` or a selection takes one way or another by this value."""


@dataclass(frozen=True)
class HostUse(Use):
    """The program's Python code reads this value."""


@dataclass(frozen=True)
class ResultUse(Use):
    """The call returns this value."""


@dataclass(frozen=True)
class LeftoverUse(Use):
    """These values are still alive after the call."""


@dataclass(frozen=True)
class PossibleGap(Record):
    """NumPy may have computed unseen. That is worth saying only if nothing was found."""

    what: str
    why: str
    value: Value | None = None
    """What NumPy could have read, if that is the doubt."""


@dataclass(frozen=True)
class FailedStep(Record):
    """The call was the replay of a step whose result is not finite."""

    when: When


@dataclass(frozen=True)
class NextStep(Record):
    """A program that is watched as a whole has begun another training step."""

    has_optimizer: bool


class Origins(NamedTuple):
    """Where a value's NaNs and Infs, or the tests of them, come from. A frontend only compares the items."""

    accidents: frozenset[object]
    """The births that may yet become findings."""
    others: frozenset[object]
    """The places of those that are deliberate, suppressed or already reported."""
