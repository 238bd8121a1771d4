"""How an analysis looks at an op while its operands are alive, with no knowledge of the framework."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsan._census import Counts
from tensorsan._report import Damage

Array = np.ndarray[Any, Any]


class Layout(NamedTuple):
    """Where a view's elements lie in its storage. The offset and the strides count elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    def view_of(self, storage: Array) -> Array:
        strides = [stride * storage.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(storage[self.offset :], self.shape, strides)


class SavedCall(NamedTuple):
    """An op's full name, and copies of its arguments in the framework's own types."""

    op: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """The copies do not go to another process with a value's origin."""
        return type(None), ()


class Inspector:
    """Positions are those of the record's inputs and outputs. Each method gives None for what it cannot do."""

    def operand(self, position: int) -> Array | None:
        """Its values before the op ran, in a dtype of NumPy's own that holds them all."""
        return None

    def result(self, position: int) -> Array | None:
        return None

    def operand_layout(self, position: int) -> Layout | None:
        """Only a framework whose views share memory has layouts."""
        return None

    def result_layout(self, position: int) -> Layout | None:
        return None

    def rerun(self, replaced: Mapping[int, Array], *, wide: bool = False) -> Sequence[Array | None] | None:
        """The op's results with some operands replaced, and if `wide`, in float64. The program sees nothing of it."""
        return None

    def call(self) -> SavedCall | None:
        """The op with its arguments as they were before it ran. The result outlives the record."""
        return None

    def result_counts(self, position: int) -> Counts | None:
        """An exact census, for a result whose counts were only derived from its operands'."""
        return None

    def count_up_to(self, position: int, magnitude: float) -> int | None:
        """How many of a result's elements are no larger than this. They are counted where they lie."""
        return None

    def operand_is_among(self, position: int, numbers: Sequence[float]) -> bool | None:
        """Whether each element of an operand, of any dtype, is one of these numbers."""
        return None

    def earlier_ops(self, position: int | None) -> Sequence[str] | None:
        """The ops that made an operand, nearest first, if the framework remembers them. A weight is "parameter".

        With no position, inside a backward formula: those that made the operand of its forward op.
        """
        return None

    def largest_input(self, position: int) -> float | None:
        """The largest magnitude in the data that went into the first trained layers on the way to an operand."""
        return None

    def parameter_name(self, position: int) -> str | None:
        """The name of an operand that is a weight."""
        return None

    def weight_with_zero_rows(self, rows: Array) -> str | None:
        """The name of a weight near the op whose rows are all zero just where these booleans are true."""
        return None

    def evidence(self, position: int, index: tuple[int, ...]) -> str | None:
        """The operands of one element of a result, as in "0 / 0 at [3, 3]"."""
        return None

    def damage(self, position: int) -> Damage | None:
        """Where a result's non-finite values lie."""
        return None
