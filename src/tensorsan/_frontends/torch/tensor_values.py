"""A value and an op as the frontend holds them until their censuses have arrived."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from tensorsan._census import Counts
from tensorsan._trace.inspector import Inspector
from tensorsan._trace.ops import Rule
from tensorsan._trace.places import Place, When
from tensorsan._trace.records import ExternalWrite, FusedKernel, Op
from tensorsan._trace.values import DATA, UNCOUNTED, Value
from tensorsan.formats import Format


class TensorValue(Value):
    """It goes into a record only once it is `counted`."""

    __slots__ = (
        "counted", "device", "dtype", "followed", "owner", "source", "stream", "suspect", "ticket", "used", "waiting",
    )  # fmt: skip

    device: int | None
    stream: int
    ticket: int
    """Where its census is under way. They are set only while it is `waiting`."""

    def __init__(
        self,
        owner: object,
        format: Format | None,
        shape: Sequence[int],
        size: int,
        basis: int,
        dtype: object = None,
        place: Place | None = None,
    ) -> None:
        self.format, self.shape, self.size, self.basis, self.place = format, shape, size, basis, place
        self.counts = UNCOUNTED
        self.owner = owner
        self.dtype = dtype
        """PyTorch's name for the format, by which a tensor is quickly matched to its value."""
        self.finite = self.counted = self.waiting = False
        self.suspect = True
        """Whether it may be non-finite, or is integers that were worked out from a value that was."""
        self.followed = False
        """Whether an analysis wants all that is done with it, even if it is finite. It is then suspect too."""
        self.used = False
        """Whether an op or a read has taken its non-finite values."""
        self.source: TensorValue | None = None
        """The value that it is a copy of, until it has that one's census."""

    def settle(self, counts: Counts) -> Self:
        self.counts, self.counted, self.waiting = counts, True, False
        self.suspect = bad = bool(counts.nan or counts.posinf or counts.neginf)
        self.finite = not bad
        return self


Writer = ExternalWrite[TensorValue]


class PendingOp:
    """The fields are those of `Op`. Most ops are healthy, and never become a record."""

    after = 0
    """How many ops of the native hook's backlog come before it."""
    is_many = False
    """Whether it stands for many ops, which it emits itself with `unfold`."""
    complex = False
    differentiated = False
    writer: Writer | None = None
    rerun: str | None = None
    setting: tuple[str, Place] | None = None
    reciprocals: TensorValue | None = None
    inspector: Inspector | None = None
    kernel: FusedKernel | None = None
    checked: TensorValue | None = None
    """An input that was held against the op's result, and need not be counted again."""

    def __init__(
        self,
        name: str,
        rule: Rule,
        place: Place,
        when: When,
        inputs: Sequence[TensorValue],
        outputs: Sequence[TensorValue] = (),
        scalars: Sequence[float] = (),
        basis: int = DATA,
        learned: bool = False,
    ) -> None:
        self.name, self.rule, self.place, self.when = name, rule, place, when
        self.inputs, self.outputs, self.scalars = inputs, outputs, scalars
        self.basis, self.learned = basis, learned

    def is_ready(self, wait: bool) -> bool:
        return not any(value.waiting for value in self.outputs)

    def unfold(self) -> None:
        raise NotImplementedError

    def record(self) -> Op[Value]:
        return Op(
            self.name, self.rule, self.place, self.when, self.inputs, self.outputs, self.scalars, self.basis,
            self.learned, self.differentiated, self.writer, self.rerun, self.setting, self.reciprocals, self.inspector,
            self.kernel,
        )  # fmt: skip
