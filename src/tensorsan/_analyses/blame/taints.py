"""A birth, and the taints that tie the non-finite values of later tensors to it."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tensorsan._analyses.growth import Growth
from tensorsan._report import Damage
from tensorsan._trace.input_records import InputSource
from tensorsan._trace.inspector import SavedCall
from tensorsan._trace.ops import Rule
from tensorsan._trace.places import Place, When
from tensorsan._trace.records import FusedKernel
from tensorsan._trace.thresholds import MOST_ORIGINS
from tensorsan._trace.values import TensorCensus

_MOST_TURNS = 5
_order = itertools.count()


class Intent(enum.IntEnum):
    """How a value came to be, from the most suspect to the least."""

    ACCIDENT = 0
    INPUT = 1
    """It came from outside, and may mark missing data."""
    PLAUSIBLE = 2
    """An infinity that may be meant, such as log(0) of a count. If it does harm, it is blamed where it was born."""
    SENTINEL = 3
    """Written on purpose. If it does harm, the op that misused it is blamed."""
    IGNORED = 4


class ChainLink(NamedTuple):
    """One op on a chain."""

    op: str
    place: Place
    when: When
    census: TensorCensus
    what: str = ""
    role: str = "changed"
    call: SavedCall | None = None
    """Only `BlameWithCalls` keeps it."""

    @property
    def called(self) -> str:
        """The op that the program called. A derivative is made of ops that it never asked for."""
        return (self.when.derivative and self.place.derives) or self.op


class Clues(NamedTuple):
    """What a birth's operands told about its fix."""

    facts: frozenset[str] = frozenset()
    """The circumstances by which advice is chosen."""
    words: Mapping[str, str] = {}
    """For the fields of that advice."""
    earlier_ops: tuple[str, ...] = ()
    """The ops that made the operand, nearest first."""


@dataclasses.dataclass(slots=True, eq=False)
class Birth:
    link: ChainLink
    rule: Rule
    cause: str
    intent: Intent
    kinds: int
    operands: tuple[TensorCensus, ...] = ()
    evidence: str | None = None
    damage: Damage | None = None
    related: tuple[ChainLink, ...] = ()
    """What came before: the lines that wrote a misused sentinel, or added an epsilon that was lost."""
    clues: Clues = Clues()  # noqa: RUF009
    later_ops: tuple[str, ...] = ()
    """The first few ops that computed with it."""
    composite: str | None = None
    """The function of which the op is one part, if no frame shows it."""
    uncertain: str | None = None
    rerun: str | None = None
    kernel: FusedKernel | None = None
    tensor: str | None = None
    """The name of a model file's input or weight that brought it in."""
    source: InputSource | None = None
    """For input: what is known of it from before it came in."""
    entry: ChainLink | None = None
    """Where it came in, if `link` is its birth in NumPy or pandas."""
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
    dropped: ChainLink | None = None
    """The op that left it out of its result."""
    reported: bool = False
    order: int = dataclasses.field(default_factory=lambda: next(_order))


@dataclasses.dataclass(slots=True)
class Taint:
    """Some of a tensor's non-finite values, and their way from one birth. Only the turns on that way are kept."""

    birth: Birth
    kinds: int
    reportable: bool
    """Whether reading it is a symptom. Deliberate values, and input that was only moved, are not reportable."""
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
    rivals: tuple[ChainLink, ...] = ()
    """Where elements were not followed: the other ops that may have produced some of the same tensor's values."""
    picked: bool = False
    """Whether some of those values were then left out, so that it matters whose they were."""
    learned: bool = False
    """Whether it was computed with trainable weights."""
    differentiated: bool = False
    looked_up: bool = False
    use: ChainLink | None = None
    """For a sentinel: the first op that summed over it."""
    turns: tuple[tuple[ChainLink, int], ...] = ()
    """Each with the number of ops before it that only passed the value on."""
    passed: int = 0
    crossed: bool = False
    """Whether an op in a CUDA graph has carried it from the last rows of a batch into earlier ones."""
    unsynced: bool = False
    """Whether it got rivals at an op whose operands were gone, so that waiting for the GPU may tell them apart."""

    def onward(self, kinds: int) -> Taint:
        return Taint(
            self.birth, kinds, self.reportable, self.computed, self.spread, self.rooted, self.weight, self.unseen,
            self.rivals, self.picked, self.learned, self.differentiated, self.looked_up, self.use, self.turns,
            self.passed + 1, self.crossed, self.unsynced,
        )  # fmt: skip

    def turn(self, link: ChainLink) -> None:
        """Make the op that `onward` just counted a link of the chain."""
        if len(self.turns) < _MOST_TURNS:
            self.turns += ((link, self.passed - 1),)
            self.passed = 0

    @property
    def in_gradients(self) -> bool:
        """Whether it has been through a backward pass or an optimizer, as a gradient's norm has."""
        links = self.birth.link, *(link for link, _ in self.turns)
        return any(link.when.phase in ("backward", "optimizer") for link in links)

    @property
    def last(self) -> ChainLink:
        return self.turns[-1][0] if self.turns else self.birth.link


class Flag(NamedTuple):
    """Booleans or indices that were worked out from a non-finite value."""

    taint: Taint
    link: ChainLink
    alarm: bool | None
    """For a test of finiteness: the answer that means "bad". None for a comparison or a ranking that a NaN decided."""
    compared: bool = False
    """Whether a comparison made it, which may be the program's way of turning a NaN away."""


class TracedSymptom(NamedTuple):
    """A symptom, with the taint that leads back from it."""

    kind: str
    what: str
    place: Place
    when: When
    taint: Taint
    time: float


@dataclasses.dataclass(slots=True, eq=False)
class Trail:
    """The finite, wrong numbers that one op has made of an overflow, on their way through later ops."""

    symptom: TracedSymptom
    steps: int = 0
    closed: bool = False


def origin_key(birth: Birth) -> object:
    """Equal for the births that are reported as one origin."""
    place = birth.link.place
    return (place.line.file, place.line.line) if place.line else None, place.node, place.frames[-1:], birth.link.called


def merge_key(taint: Taint) -> tuple[Place, str, bool]:
    """Equal for the taints that a tensor keeps as one."""
    return taint.birth.link.place, taint.birth.link.op, taint.reportable


def most_suspect(taints: Iterable[Taint]) -> tuple[Taint, ...]:
    """One taint for each place of birth, the most suspect first."""
    merged: dict[tuple[Place, str, bool], Taint] = {}
    for taint in sorted(taints, key=_suspicion):
        key = merge_key(taint)
        first = merged.setdefault(key, taint)
        if taint.kinds & ~first.kinds:
            merged[key] = dataclasses.replace(first, kinds=first.kinds | taint.kinds)
    kept: list[Taint] = []
    covered = 0
    for taint in merged.values():
        if len(kept) < MOST_ORIGINS or taint.kinds & ~covered:
            kept.append(taint)
            covered |= taint.kinds
    return tuple(kept)


def _suspicion(taint: Taint) -> tuple[bool, bool, int, bool, bool, int]:
    birth = taint.birth
    # Input that has gone through a layer outranks missing labels, which only meet the loss. Of two masks, the
    # later one is what closed the row.
    order = birth.order if taint.reportable else -birth.order
    return not taint.reportable, birth.scaled, birth.intent, not taint.spread, not taint.crossed, order
