"""The Census, made from the counts of an array's pieces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorsan._census.codes import NULL_POINTER, Counts
from tensorsan._census.replicas import worst_replicas
from tensorsan._views import Array, Index, Whole, parts_of


@dataclass(frozen=True)
class Census:
    """What one pass over an array found.

    A complex value counts once: as NaN if either part is, else as +Inf, else as -Inf. It is subnormal or at the
    maximum if either part is, and zero if both are.
    """

    size: int
    nan: int
    posinf: int
    neginf: int
    zero: int
    subnormal: int
    at_max: int
    """Values at the format's largest magnitude: the only sign of overflow where casts saturate."""
    max_abs: float
    """The largest finite magnitude, of either part if complex; 0.0 if nothing is finite."""
    first_bad: tuple[int, ...] | None
    """The index of the first NaN or Inf in the array's own row-major order."""
    finite: bool


def combine(array: Array, counts: Sequence[Counts]) -> Census:
    """`counts` has one item for each piece of the array."""
    if any(each[7] == NULL_POINTER for each in counts):
        raise ValueError("the batch's array of pointers holds a null one")
    array, counts = worst_replicas(array, counts)
    if not isinstance(array, Whole):
        (found,) = counts
        return Census(array.size, *found[:7], unravel(found[7], array.shape), found[7] < 0)
    parts, zeros = parts_of(array), array.implicit_zeros or 0
    nan, posinf, neginf, zero, subnormal, at_max = (sum(int(each[field]) for each in counts) for field in range(6))
    firsts = [(part, unravel(each[7], part.piece.shape)) for part, each in zip(parts, counts, strict=True)]
    first = min((part.place(index) for part, index in firsts if index is not None), default=None)
    size, max_abs = zeros + sum(part.piece.size for part in parts), max((each[6] for each in counts), default=0.0)
    return Census(size, nan, posinf, neginf, zero + zeros, subnormal, at_max, max_abs, first, first is None)


def unravel(flat: int, shape: Index) -> Index | None:
    if flat < 0:
        return None
    index = []
    for length in reversed(shape):
        flat, place = divmod(flat, length)
        index.append(place)
    return tuple(reversed(index))


def ravel(index: Index, shape: Index) -> int:
    flat = 0
    for place, length in zip(index, shape, strict=True):
        flat = flat * length + place
    return flat
