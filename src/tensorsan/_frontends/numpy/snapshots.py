"""A copy of an array with bad values, and the ways to tell that another array's bad value is one of them.

It holds no reference to the array, not even a weak one, which would make `ndarray.resize` fail.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorsan._trace.inspector import Array

_MOST_VALUES = 1 << 21
_MOST_ANCHORS, _MOST_LINES = 256, 8
_ENOUGH = 3
"""Shared numbers that show two lines to be the same data. One that needs all of float32's digits counts as many."""
_FEWEST_PATTERNS = 16
"""Equal positions mean something only if there were at least this many ways to place the bad values."""
_FEWEST_ALL_BAD = 8


class Proof(enum.IntEnum):
    POSITIONS = 1
    """The arrays are bad in the same places, though their finite values differ."""
    NEIGHBOURS = 2
    """The same finite numbers lie in the value's row or column."""
    MEMORY = 3


class Match(NamedTuple):
    proof: Proof
    row: int
    column: int


class Snapshot:
    """Its leading axes are rows and its last is columns. Of a large array it has the rows from the first bad one on."""

    def __init__(self, array: Array, own: Array | None = None) -> None:
        """`own` marks the values that it answers for; by default, all that are bad."""
        self.shape, self._is_one_birth = array.shape, own is not None
        width = array.shape[-1] if array.ndim > 1 else 1
        matrix = array.reshape(-1, width)
        own = ~np.isfinite(matrix) if own is None else own.reshape(-1, width)
        if matrix.size > _MOST_VALUES:
            height = max(_MOST_VALUES // width, 1)
            start = min(int(own.argmax()) // width, len(matrix) - height)
            matrix, own = matrix[start : start + height], own[start : start + height].copy()
        self.own, self.bad = own, ~np.isfinite(matrix)
        self.values = matrix.astype(np.float32)
        self._itemsize, self._strides = matrix.itemsize, matrix.strides
        self._address = matrix.__array_interface__["data"][0] if np.may_share_memory(matrix, array) else None

    @property
    def nbytes(self) -> int:
        """With the index that a search may add."""
        return int(self.values.size) * 14

    def samples(self, most: int) -> list[tuple[int, int]]:
        """The first bad value of each of some columns, and the last of all."""
        columns = np.flatnonzero(self.own.any(axis=0))
        chosen = columns[:: -(-len(columns) // most)].tolist() if len(columns) else []
        found = [(int(self.own[:, column].argmax()), column) for column in chosen]
        last = [(len(self.own) - 1 - int(self.own[::-1, column].argmax()), column) for column in chosen[-1:]]
        return list(dict.fromkeys(found + last))

    def find(self, other: Snapshot, row: int, column: int) -> Match | None:
        """Which of its own values the other's bad value is."""
        value = other.values[row, column]
        if _kind(value) not in self._kinds:
            return None
        for match in self._matches(other, row, column):
            if self.own[match.row, match.column] and _kind(self.values[match.row, match.column]) == _kind(value):
                return match
        return None

    @functools.cached_property
    def _kinds(self) -> set[tuple[bool, bool]]:
        values = self.values[self.own]
        codes = np.bincount(np.isnan(values) * 2 + np.signbit(values), minlength=4)
        return {(code > 1, code % 2 == 1) for code in range(4) if codes[code]}

    @functools.cached_property
    def _index(self) -> tuple[Array, Array]:
        """The numbers in the rows and columns of its own values, sorted, and their flat positions."""
        near = self.own.any(axis=1, keepdims=True) | self.own.any(axis=0, keepdims=True)
        positions = np.flatnonzero(near & ~self.bad & (self.values != 0)).astype(np.int32)
        numbers = self.values.ravel()[positions]
        order = np.argsort(numbers)
        return numbers[order], positions[order]

    def _matches(self, other: Snapshot, row: int, column: int) -> Iterator[Match]:
        if at := self._in_memory(other, row, column):
            yield Match(Proof.MEMORY, *at)
        is_twin = other.values.size == self.values.size and np.array_equal(other.bad.ravel(), self.bad.ravel())
        same = divmod(row * other.values.shape[1] + column, self.values.shape[1])
        if is_twin and not self.bad.all() and np.array_equal(other.values.ravel(), self.values.ravel(), equal_nan=True):
            yield Match(Proof.NEIGHBOURS, *same)
        for line, position in ((other.values[row], column), (other.values[:, column], row)):
            yield from self._by_neighbours(line, position)
        if self._is_one_birth and self._is_reordered(other):
            first = divmod(int(self.own.argmax()), self.values.shape[1])
            yield Match(Proof.NEIGHBOURS, *first)
        if is_twin and _is_telling(self.bad):
            yield Match(Proof.POSITIONS, *same)
        elif len(other.bad) == len(self.bad) and _is_telling(pattern := other.bad[:, column]):
            for each in np.flatnonzero(self.own[row])[:_MOST_ANCHORS].tolist():
                has_moved = other.bad.shape == self.bad.shape and each != column
                if not has_moved and np.array_equal(self.bad[:, each], pattern):
                    yield Match(Proof.POSITIONS, row, each)

    def _is_reordered(self, other: Snapshot) -> bool:
        """Whether the other has all the same numbers, as after its axes were swapped."""
        if other.values.size != self.values.size or not other.bad.sum() == self.bad.sum() == self.own.sum():
            return False
        ours, theirs = np.sort(self.values[~self.bad]), np.sort(other.values[~other.bad])
        return len(np.unique(ours)) >= _FEWEST_PATTERNS and np.array_equal(ours, theirs)

    def _in_memory(self, other: Snapshot, row: int, column: int) -> tuple[int, int] | None:
        """Freed memory is used again, so the other's row must also hold what was there."""
        if self._address is None or other._address is None or self._itemsize != other._itemsize:
            return None
        start = other._address + row * other._strides[0] - self._address
        if (found := self._at(start + column * other._strides[1])) is None:
            return None
        line, step = (other.values[row], other._strides[1]) if other.values.shape[1] > 1 else (None, 0)
        if line is None:
            line, step, start = other.values[:, 0], other._strides[0], other._address - self._address
        for index in range(0, len(line), -(-len(line) // _MOST_LINES)):
            if (at := self._at(start + index * step)) is None:
                return None
            if self.values[at] != line[index] and not (math.isnan(self.values[at]) and math.isnan(line[index])):
                return None
        return found if other.values.size > 1 else None

    def _at(self, offset: int) -> tuple[int, int] | None:
        """The element that lay so many bytes after the first."""
        index = [0, 0]
        for axis in sorted((0, 1), key=self._strides.__getitem__, reverse=True):
            if self.values.shape[axis] > 1 and self._strides[axis] > 0:
                index[axis], offset = divmod(offset, self._strides[axis])
        inside = not offset and all(0 <= at < length for at, length in zip(index, self.values.shape, strict=True))
        return (index[0], index[1]) if inside else None

    def _by_neighbours(self, line: Array, position: int) -> Iterator[Match]:
        """Look the line's rarest number up, and compare the line with the rows and columns in which that stands."""
        numbers, positions = self._index
        begin = max(position - _MOST_ANCHORS, 0)
        near = line[begin : position + _MOST_ANCHORS]
        starts = np.searchsorted(numbers, near)
        counts = np.searchsorted(numbers, near, "right") - starts
        if not counts.any():
            return
        anchor = int(np.where(counts, counts, len(numbers) + 1).argmin())
        for flat in positions[starts[anchor] :][: min(counts[anchor], _MOST_LINES)].tolist():
            row, column = divmod(flat, self.values.shape[1])
            for at in _own_in(self.values[row], self.own[row], line, position, column - begin - anchor):
                yield Match(Proof.NEIGHBOURS, row, at)
            for at in _own_in(self.values[:, column], self.own[:, column], line, position, row - begin - anchor):
                yield Match(Proof.NEIGHBOURS, at, column)


def snapshots_of(array: Array, own: Array) -> list[Snapshot]:
    """Of a large array also the rows with its own values, or if those are too many, some of their columns."""
    if array.size < 2:
        return []
    found = [Snapshot(array, own)]
    if array.size > _MOST_VALUES and array.ndim == 2:
        rows, is_own = np.flatnonzero(own.any(axis=1)), np.asarray(own.any(axis=0))
        room = _MOST_VALUES // len(rows) - int(is_own.sum())
        if room > 0:
            chosen = np.ix_(rows, np.flatnonzero(is_own | (np.cumsum(~is_own) <= room)))
            found.append(Snapshot(array[chosen], own[chosen]))
    return found


def _own_in(kept: Array, own: Array, line: Array, position: int, shift: int) -> list[int]:
    """Where in a kept line the bad value of another may be. `shift` lays one of its numbers on an equal one."""
    if not own.any():
        return []
    kept_finite, finite = np.isfinite(kept), np.isfinite(line)
    ours, theirs = np.unique(kept[kept_finite & (kept != 0)]), np.unique(line[finite & (line != 0)])
    shared = np.intersect1d(ours, theirs, assume_unique=True)
    has_many_digits = bool((shared.view(np.uint32) & 0xFF).any())
    if 2 * len(shared) <= min(len(ours), len(theirs)) or not (has_many_digits or len(shared) >= _ENOUGH):
        return []
    begin, end = max(-shift, 0), min(len(line), len(kept) - shift)
    pairs = begin + np.flatnonzero(finite[begin:end] & kept_finite[begin + shift : end + shift])
    in_order = len(pairs) >= len(shared) and np.array_equal(line[pairs], kept[pairs + shift])
    if in_order and (len(line) >= len(kept) or pairs[0] < position < pairs[-1]):
        return [position + shift] if begin <= position < end else []
    # It was shuffled or cut down. Some of its bad values are the kept line's own only if the rest are too few.
    bad, kept_bad = len(line) - int(finite.sum()), len(kept) - int(kept_finite.sum())
    if not kept_bad - int(own.sum()) < bad <= kept_bad:
        return []
    places = np.flatnonzero(own)
    return list(places[np.argsort(abs(places - position - shift))[:_MOST_LINES]].tolist())


def _kind(value: float) -> tuple[bool, bool]:
    """A NaN has a sign too. On x86 that tells one that was computed from one that was written."""
    return math.isnan(value), math.copysign(1, value) < 0


def _is_telling(bad: Array) -> bool:
    count = int(np.count_nonzero(bad))
    if count == bad.size:
        return count >= _FEWEST_ALL_BAD
    return bad.size >= _FEWEST_PATTERNS or math.comb(bad.size, count) >= _FEWEST_PATTERNS
