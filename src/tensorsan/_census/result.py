"""The Census, made from the counts of an array's pieces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorsan._census.codes import NULL_POINTER, Counts, total_of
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
    if any(each.first_bad == NULL_POINTER for each in counts):
        raise ValueError("the batch's array of pointers holds a null one")
    array, counts = worst_replicas(array, counts)
    if not isinstance(array, Whole):
        (found,) = counts
        return Census(*census_fields(array.size, found, unravel(found.first_bad, array.shape)))
    parts, zeros = parts_of(array), array.implicit_zeros or 0
    firsts = [(part, unravel(each.first_bad, part.piece.shape)) for part, each in zip(parts, counts, strict=True)]
    first = min((part.place(index) for part, index in firsts if index is not None), default=None)
    size = zeros + sum(part.piece.size for part in parts)
    return Census(*census_fields(size, total_of([*counts, Counts(zero=zeros)]), first))


def census_fields(
    size: int, counts: Counts, first_bad: Index | None
) -> tuple[int, int, int, int, int, int, int, float, Index | None, bool]:
    """In the order of `Census`, which a scan's `StoredTensor` shares."""
    nan, posinf, neginf, zero, subnormal, at_max, max_abs, _ = counts
    return size, nan, posinf, neginf, zero, subnormal, at_max, max_abs, first_bad, first_bad is None


def as_counts(census: Census, shape: Index) -> Counts:
    first = -1 if census.first_bad is None else ravel(census.first_bad, shape)
    return Counts(
        census.nan, census.posinf, census.neginf, census.zero, census.subnormal, census.at_max, census.max_abs, first
    )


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
