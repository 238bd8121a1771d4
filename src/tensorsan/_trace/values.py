"""What a tensor held at one time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorsan._census import Counts
from tensorsan._report import Values
from tensorsan._trace.places import Place
from tensorsan.formats import FORMATS, Format

UNKNOWN = -1
"""A count or an index of a census that was derived from other censuses. Its magnitude is then an upper bound."""

NAN, POSINF, NEGINF = 1, 2, 4
INF = POSINF | NEGINF

# A value's basis: what it was computed from. That is any data, or only constants and integers, or only constants and
# booleans. The least among an op's operands passes to its outputs.
DATA, NUMBERS, MASKS = 0, 1, 2

NARROW = frozenset(format.name for format in FORMATS if format.is_float and format.max < 1e30)
"""The formats whose range falls far short of float32's, so that ordinary numbers overflow or vanish in them."""


def finite_up_to(max_abs: float) -> Counts:
    """The counts of a tensor that was not read, but is known to be finite and no larger than this."""
    return Counts(0, 0, 0, UNKNOWN, UNKNOWN, UNKNOWN, max_abs, UNKNOWN)


UNCOUNTED = finite_up_to(0.0)


class Value:
    """The object is its own id. It never changes once it is in a record, and refers to no tensor or earlier value."""

    __slots__ = ("__weakref__", "basis", "counts", "finite", "format", "place", "shape", "size")

    def __init__(
        self,
        format: Format | None,
        shape: Sequence[int],
        size: int,
        basis: int,
        counts: Counts = UNCOUNTED,
        place: Place | None = None,
    ) -> None:
        self.format = format
        """None for integers and booleans."""
        self.shape = shape
        self.size = size
        self.basis = basis
        self.counts = counts
        self.finite = not counts.bad
        self.place = place
        """Where it was made."""

    @property
    def kinds(self) -> int:
        counts = self.counts
        return (NAN if counts.nan else 0) | (POSINF if counts.posinf else 0) | (NEGINF if counts.neginf else 0)

    @property
    def bad(self) -> int:
        return self.counts.bad

    @property
    def max_abs(self) -> float:
        return self.counts.max_abs

    @property
    def exact(self) -> bool:
        return self.counts.at_max != UNKNOWN

    @property
    def may_hold_zero(self) -> bool:
        return self.counts.zero != 0

    @property
    def is_narrow(self) -> bool:
        return self.format is not None and self.format.name in NARROW

    def census(self) -> TensorCensus:
        return TensorCensus(self.format, tuple(self.shape), self.counts)


class TensorCensus(NamedTuple):
    """A value's counts with its format and shape, to keep for a report after the value is gone."""

    format: Format | None
    shape: tuple[int, ...]
    counts: Counts

    @property
    def first_bad(self) -> tuple[int, ...] | None:
        if self.counts.first_bad < 0:
            return None
        return tuple(map(int, np.unravel_index(self.counts.first_bad, self.shape))) if self.shape else ()

    @property
    def is_bad_only_at_the_end(self) -> bool:
        """Whether whole rows at the end are bad, and nothing before them, as in a padded batch."""
        first, row = self.counts.first_bad, self.shape[-1] if len(self.shape) > 1 else 1
        return first > 0 and first % row == 0 and first + self.counts.bad == math.prod(self.shape)

    def values(self) -> Values:
        counts, name = self.counts, self.format.name if self.format else "integer"
        max_abs = None if counts.at_max == UNKNOWN else counts.max_abs
        return Values(name, self.shape, counts.nan, counts.posinf, counts.neginf, max_abs, self.first_bad)


def derive_counts(output: Value, inputs: Sequence[Value]) -> Counts:
    """The census of a copy, which holds all of its inputs' values, each equally often."""
    if len(inputs) == 1 and (inputs[0].shape == output.shape or (inputs[0].finite and inputs[0].size == output.size)):
        return inputs[0].counts
    total, all_counts = sum(value.size for value in inputs) or 1, [value.counts for value in inputs]
    return finite_up_to(max((each.max_abs for each in all_counts), default=0.0))._replace(
        nan=-(-sum(each.nan for each in all_counts) * output.size // total),
        posinf=-(-sum(each.posinf for each in all_counts) * output.size // total),
        neginf=-(-sum(each.neginf for each in all_counts) * output.size // total),
        zero=UNKNOWN if any(each.zero for each in all_counts) else 0,
    )


def kind_names(kinds: int) -> str:
    return "NaN" if kinds & NAN else "-Inf" if kinds == NEGINF else "Inf"
