"""The Extent: a view whose values are still in a file."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tensorsan._files import errors, limits
from tensorsan._files.checksums import Checksum
from tensorsan._files.regions import Region, Source
from tensorsan._views.piece import Index
from tensorsan._views.stored import Storage, storage
from tensorsan._views.strided import MAX_AXES, dense_strides
from tensorsan.formats import Format

_MAX_VALUES = 1 << 56


class Extent(NamedTuple):
    """Distances are in bits, and no stride is negative. Make one with `dense` or `strided`, which check its bounds."""

    source: Source
    start: int
    storage: Storage
    shape: Index
    strides: Index
    span: int
    """From the start of the first value to the end of the last; 0 if there are none."""
    origin: Index | None = None
    """Its first value's index in the tensor, if it is only a part of that."""

    @property
    def bytes(self) -> int:
        return (self.span + 7) // 8

    def split(self, limit: int) -> Iterator[Extent]:
        """Yield pieces of at most `limit` bytes, in the order in which they are stored."""
        if self.span <= 8 * limit:
            yield self
            return
        axis = max(range(len(self.shape)), key=lambda axis: (self.shape[axis] > 1) * self.strides[axis])
        length, stride = self.shape[axis], self.strides[axis]
        inner = self.span - (length - 1) * stride
        step = max((8 * limit - inner) // stride + 1, 1)
        origin = self.origin or (0,) * len(self.shape)
        for at in range(0, length, step):
            taken = min(step, length - at)
            shape = (*self.shape[:axis], taken, *self.shape[axis + 1 :])
            corner = (*origin[:axis], origin[axis] + at, *origin[axis + 1 :])
            start, span = self.start + at * stride, inner + (taken - 1) * stride
            yield from Extent(self.source, start, self.storage, shape, self.strides, span, corner).split(limit)


class Deferred(NamedTuple):
    """Extents that take reading to find, which is left to the thread and the rank that count them."""

    bytes: int
    find: Callable[[], Sequence[Extent | Checksum]]
    """Gives the extents, and the checksums of the zip that holds them, if one does."""


def stored_as(
    format: Format, big_endian: bool = False, *, packed: bool = True, negated: tuple[bool, bool] = (False, False)
) -> Storage:
    return storage(format, 1, packed and format.bits < 8, big_endian and format._part_bits > 8, negated)


def as_index(numbers: Any, what: str = "shape") -> Index:
    """Accept only what a kernel can take for a shape or for strides."""
    if type(numbers) not in (list, tuple):
        raise errors.damaged(f"a tensor's {what} is not a list")
    if len(numbers) > MAX_AXES:
        limits.within(MAX_AXES, len(numbers), "axes")
    for number in numbers:
        if type(number) is not int or not 0 <= number < _MAX_VALUES:
            raise errors.damaged(f"a tensor's {what} holds something that is no length")
    return tuple(numbers)


def dense_bytes(stored: Storage, shape: Index) -> int:
    return (_dense_layout(shape, stored.value_bits)[1] + 7) // 8


def dense(region: Region, stored: Storage, shape: Index, origin: Index | None = None) -> Extent:
    """Values in row-major order, from the start of the region."""
    strides, span = _dense_layout(shape, stored.value_bits)
    if span > 8 * region.size:
        raise errors.damaged(
            f"a tensor of shape {list(shape)} needs {(span + 7) // 8:,} bytes, but has {region.size:,}"
        )
    return Extent(region.source, 8 * region.start, stored, shape, strides, span, origin)


def strided(region: Region, stored: Storage, shape: Index, strides: Index, offset: int = 0) -> Extent:
    """`strides` and `offset` are in bits."""
    if not all(shape):
        return dense(region, stored, shape)
    span = _strided_span(shape, strides, stored.value_bits)
    if offset < 0:
        raise errors.damaged("a tensor starts before its storage")
    if offset + span > 8 * region.size:
        beyond = (offset + span + 7) // 8 - region.size
        raise errors.damaged(f"a tensor of shape {list(shape)} reaches {beyond:,} bytes past its storage")
    return Extent(region.source, 8 * region.start + offset, stored, shape, strides, span)


@lru_cache(1024)
def _strided_span(shape: Index, strides: Index, bits: int) -> int:
    if len(shape) != len(strides) or min(strides, default=0) < 0 or math.prod(shape) >= _MAX_VALUES:
        raise errors.damaged(f"no tensor has the shape {list(shape)} with those strides")
    span, visited = bits, 1
    for length, stride in zip(shape, strides, strict=True):
        span += (length - 1) * stride
        visited *= length if stride else 1
    if visited > limits.OVERLAP_RATIO * span // bits:
        limits.within(limits.OVERLAPPING_VALUES, visited, "values in a view that overlaps itself")
    return span


@lru_cache(1024)
def _dense_layout(shape: Index, bits: int) -> tuple[Index, int]:
    return dense_strides(shape, bits), math.prod(shape) * bits
