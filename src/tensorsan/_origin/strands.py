"""A birth, and the strands that tie the non-finite values of later tensors to it."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from tensorsan._origin.growth import Growth
from tensorsan._origin.ops import Rule
from tensorsan._origin.tape import Place, Sample, When
from tensorsan._origin.thresholds import MOST_ORIGINS
from tensorsan._report import Damage

_MOST_TURNS = 5
_order = itertools.count()


class Intent(enum.IntEnum):
    """How a value came to be, from the most suspect to the least."""

    ACCIDENT = 0
    INPUT = 1
    """It came from outside, and may mark missing data."""
    POLE = 2
    """An infinity that may be meant, such as log(0) of a count. If it does harm, it is blamed where it was born."""
    SENTINEL = 3
    """Written on purpose. If it does harm, the op that misused it is blamed."""
    IGNORED = 4


class Act(NamedTuple):
    """One op on a chain."""

    op: str
    place: Place
    when: When
    sample: Sample
    what: str = ""
    role: str = "changed"

    @property
    def called(self) -> str:
        """The op that the program called. A derivative is made of ops that it never asked for."""
        return (self.when.derivative and self.place.derives) or self.op


@dataclasses.dataclass(slots=True, eq=False)
class Birth:
    act: Act
    rule: Rule
    cause: str
    intent: Intent
    kinds: int
    operands: tuple[Sample, ...] = ()
    evidence: str | None = None
    damage: Damage | None = None
    related: tuple[Act, ...] = ()
    """What came before: the lines that wrote a misused sentinel, or added an epsilon that was lost."""
    uncertain: str | None = None
    rerun: str | None = None
    tensor: str | None = None
    """The name of a model file's input or weight that brought it in."""
    growth: Growth | None = None
    masklike: bool = False
    """An Inf that may serve as a mask or a bound, such as a very negative constant that overflowed."""
    log_of_zero: bool = False
    """A -Inf that is the right answer in log space."""
    missing: bool = False
    """A statistic of values that were all marked as missing, such as their `nanmean`."""
    number: str | None = None
    """If it was a Python or NumPy number and no tensor: what that number is."""
    handled: str | None = None
    """How the program dealt with it."""
    scaled: bool = False
    """An overflow in gradients that a loss scale had multiplied."""
    seen_by_scaler: bool = False
    """Whether a loss scaler, or the program's own test, has found it."""
    became_nan: bool = False
    dropped: Act | None = None
    """The op that left it out of its result."""
    reported: bool = False
    order: int = dataclasses.field(default_factory=lambda: next(_order))


@dataclasses.dataclass(slots=True)
class Strand:
    """Some of a tensor's non-finite values, and their way from one birth. Only the turns on that way are kept."""

    birth: Birth
    kinds: int
    armed: bool
    """Whether reading it is a symptom. Deliberate values, and input that was only moved, are not armed."""
    computed: bool = False
    """Whether any op did more than move it."""
    spread: bool = False
    """Whether it went through an op that mixes elements."""
    rooted: bool = False
    """Whether a root was taken of it, after which its true value would be well within range."""
    weight: str | None = None
    """The parameter that brought an input value in."""
    unseen: str | None = None
    """Opaque code that it went through, where another birth could hide behind it."""
    rivals: tuple[Act, ...] = ()
    """Where elements were not followed: the other ops that may have produced some of the same tensor's values."""
    picked: bool = False
    """Whether some of those values were then left out, so that it matters whose they were."""
    learned: bool = False
    """Whether it was computed with trainable weights."""
    differentiated: bool = False
    looked_up: bool = False
    use: Act | None = None
    """For a sentinel: the first op that summed over it."""
    turns: tuple[tuple[Act, int], ...] = ()
    """Each with the number of ops before it that only passed the value on."""
    passed: int = 0

    def onward(self, kinds: int) -> Strand:
        return Strand(
            self.birth, kinds, self.armed, self.computed, self.spread, self.rooted, self.weight, self.unseen,
            self.rivals, self.picked, self.learned, self.differentiated, self.looked_up, self.use, self.turns,
            self.passed + 1,
        )  # fmt: skip

    def turn(self, act: Act) -> None:
        """Make the op that `onward` just counted a link of the chain."""
        if len(self.turns) < _MOST_TURNS:
            self.turns += ((act, self.passed - 1),)
            self.passed = 0

    @property
    def last(self) -> Act:
        return self.turns[-1][0] if self.turns else self.birth.act


class Flag(NamedTuple):
    """Booleans or indices that were worked out from a non-finite value."""

    strand: Strand
    act: Act
    alarm: bool | None
    """For a test of finiteness: the answer that means "bad". None for a comparison or a ranking that a NaN decided."""
    compared: bool = False
    """Whether a comparison made it, which may be the program's way of turning a NaN away."""


class Harm(NamedTuple):
    """A symptom, with the strand that leads back from it."""

    kind: str
    what: str
    place: Place
    when: When
    strand: Strand
    time: float


def origin_key(birth: Birth) -> object:
    """Equal for the births that are reported as one origin."""
    place = birth.act.place
    return (place.line.file, place.line.line) if place.line else None, place.node, place.frames[-1:], birth.act.called


def merge_key(strand: Strand) -> tuple[Place, str, bool]:
    """Equal for the strands that a tensor keeps as one."""
    return strand.birth.act.place, strand.birth.act.op, strand.armed


def most_suspect(strands: Iterable[Strand]) -> tuple[Strand, ...]:
    """One strand for each place of birth, the most suspect first."""
    merged: dict[tuple[Place, str, bool], Strand] = {}
    for strand in sorted(strands, key=_suspicion):
        key = merge_key(strand)
        first = merged.setdefault(key, strand)
        if strand.kinds & ~first.kinds:
            merged[key] = dataclasses.replace(first, kinds=first.kinds | strand.kinds)
    kept: list[Strand] = []
    covered = 0
    for strand in merged.values():
        if len(kept) < MOST_ORIGINS or strand.kinds & ~covered:
            kept.append(strand)
            covered |= strand.kinds
    return tuple(kept)


def _suspicion(strand: Strand) -> tuple[bool, bool, int, bool, int]:
    birth = strand.birth
    # Input that has gone through a layer outranks missing labels, which only meet the loss. Of two masks, the
    # later one is what closed the row.
    order = birth.order if strand.armed else -birth.order
    return not strand.armed, birth.scaled, birth.intent, not strand.spread, order
