"""Which values lie where in a buffer that was written in parts, or out of the tracer's sight."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NamedTuple

from tensorsan._frontends.torch.tensor_values import TensorValue, Writer
from tensorsan._trace.inspector import Layout
from tensorsan._trace.values import MASKS

_MOST_MARKS = 64


class Region(NamedTuple):
    """The bytes of a view, taken as rows of `width` bytes that lie `pitch` apart, from `start` up to `stop`."""

    start: int
    stop: int
    pitch: int
    width: int
    axes: tuple[tuple[int, int], ...]
    """Stride in bytes and length of each axis; none if the view has no gaps."""
    scattered: bool = False
    """Whether only some of those bytes are meant, as after a write by an index."""

    @classmethod
    def of(cls, offset: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Region:
        """The region of a view whose offset and non-negative strides count elements."""
        axes = sorted((stride, length) for stride, length in zip(strides, shape, strict=True) if length > 1 and stride)
        pitch = width = span = 1
        dense = True
        for stride, length in axes:
            dense &= stride <= span
            if stride > span and pitch == width:
                pitch, width = stride, span
            elif stride % pitch:
                pitch = width = 1
            span += stride * (length - 1)
        gapped = () if dense else tuple((stride * itemsize, length) for stride, length in axes)
        return cls(offset * itemsize, (offset + span) * itemsize, pitch * itemsize, width * itemsize, gapped)

    def layout(self, itemsize: int) -> Layout | None:
        """The same elements, in any order."""
        axes = self.axes or ((itemsize, (self.stop - self.start) // itemsize),)
        if self.scattered:
            return None
        return Layout(self.start // itemsize, tuple(n for _, n in axes), tuple(step // itemsize for step, _ in axes))

    def overlaps(self, other: Region) -> bool:
        """False only if the two share no byte."""
        if self.stop <= other.start or other.stop <= self.start:
            return False
        if self.pitch != other.pitch:
            return True
        shift = (other.start - self.start) % self.pitch
        return shift < self.width or shift + other.width > self.pitch

    def covers(self, other: Region) -> bool:
        """True only if every byte of the other is in this one."""
        within = not self.axes and self.start <= other.start and other.stop <= self.stop
        return not self.scattered and (within or self == other._replace(scattered=False))


class Buffer:
    """A storage that one value does not describe. The common case, one op that wrote it whole, needs no Buffer."""

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.marks: list[tuple[Region | None, TensorValue]] = []
        """Writes, oldest first. One without a region lies under all that follow."""
        self.writer: Writer | None = None
        self.stale = False
        """Whether it may hold something that no mark tells of."""
        self.shared = False
        """Whether code outside the framework can write to it at any time."""
        self.latest: TensorValue | None = None
        """The last write."""
        self.whole = False
        """Whether that was to all of it."""
        self.replaced: set[TensorValue] = set()
        """The marks of which a write by an index may have replaced any part, so that their counts say too much."""
        self.from_outside: TensorValue | None = None
        """A census of shared memory to whose non-finite values no op has contributed."""
        self.written = False
        self.basis = MASKS
        self.max_abs = 0.0
        """Of the finite writes whose marks were dropped."""
        self._tidy_at = 8

    def write(self, region: Region | None, value: TensorValue) -> None:
        if region is None:
            self.marks, self.basis, self.max_abs = [], value.basis, 0.0
        else:
            self.marks = [(old, held) for old, held in self.marks if old is None or not region.covers(old)]
            self.basis = min(self.basis, value.basis)
        if region is None or region.scattered:
            self.replaced = {held for _, held in self.marks if not held.finite}
        self.marks.append((region, value))
        self.latest, self.whole = value, region is None
        self.written = True
        if len(self.marks) > self._tidy_at:
            self._tidy()

    @property
    def never_written(self) -> bool:
        return not self.written and self.writer is not None and self.writer.cause == "unwritten_memory"

    def copy(self) -> Buffer:
        twin = copy.copy(self)
        twin.marks, twin.replaced, twin.shared = list(self.marks), set(self.replaced), False
        return twin

    def under(self, region: Region | None) -> list[TensorValue]:
        """The writes that a read of the region may see, newest first."""
        found = []
        for written, value in reversed(self.marks):
            if written is None or region is None or written.overlaps(region):
                found.append(value)
                if written is not None and region is not None and written.covers(region):
                    break
        return found

    def _tidy(self) -> None:
        self.max_abs = max([self.max_abs, *(value.max_abs for _, value in self.marks if value.finite)])
        self.marks = [(region, value) for region, value in self.marks if value.followed or not value.finite]
        self._tidy_at = 2 * len(self.marks) + 8

    def take_oldest(self) -> list[TensorValue]:
        """If there are too many non-finite writes, forget the oldest, and return them, newest first."""
        if len(self.marks) <= 2 * _MOST_MARKS:
            return []
        old = self.marks[:-_MOST_MARKS]
        self.marks[:-_MOST_MARKS] = [(region, value) for region, value in old if not (value.bad or value.followed)]
        return [value for _, value in reversed(old) if value.bad or value.followed]


def uncounted_writer(record: TensorValue | Buffer | None) -> Writer | None:
    """What may have written to a storage since it was last counted."""
    return record.writer if isinstance(record, Buffer) and record.stale else None
