"""Walks protobuf messages in place, so that a field of a gigabyte is located and never copied."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsan._files import errors, limits
from tensorsan._files.regions import Cursor, Region

_MOST_FIELDS = 10_000_000
_FIXED_BYTES = {1: 8, 5: 4}

Value = int | Region
"""A varint, or where any other field's bytes lie."""


class Message:
    """The fields of one message, by number."""

    def __init__(self, reader: Reader, fields: dict[int, list[Value]], depth: int) -> None:
        self._reader, self.fields, self._depth = reader, fields, depth

    def regions(self, number: int) -> list[Region]:
        return [value for value in self.fields.get(number, ()) if isinstance(value, Region)]

    def messages(self, number: int) -> Iterator[Message]:
        return (self._reader.message(region, self._depth + 1) for region in self.regions(number))

    def text(self, number: int) -> str:
        """The first, if the field is repeated."""
        regions = self.regions(number)
        return self._reader.small(regions[0]).decode(errors="backslashreplace") if regions else ""

    def integer(self, number: int) -> int:
        return next(reversed(self.integers(number)), 0)

    def integers(self, number: int) -> list[int]:
        """A short repeated field, packed or not."""
        found: list[int] = []
        for value in self.fields.get(number, ()):
            found += [value] if isinstance(value, int) else self._reader.varints(value)
        return found


class Reader:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._fields = 0

    def message(self, region: Region, depth: int = 0) -> Message:
        limits.within(limits.NESTING, depth, "levels of nesting")
        cursor, fields = self._cursor, dict[int, list[Value]]()
        end = self._seek(region)
        while cursor.tell() < end:
            self._fields = limits.within(_MOST_FIELDS, self._fields + 1, "fields in a protobuf")
            number, kind = divmod(self._varint(), 8)
            if not number or kind not in (0, 1, 2, 5):
                raise errors.damaged(f"its protobuf makes no sense at byte {cursor.tell():,}")
            value = cursor.skip(_FIXED_BYTES.get(kind) or self._varint()) if kind else self._varint()
            fields.setdefault(number, []).append(value)
        if cursor.tell() > end:
            raise errors.damaged(f"a field of its protobuf runs past its message's end, at byte {end:,}")
        return Message(self, fields, depth)

    def small(self, region: Region) -> bytes:
        self._seek(region)
        return self._cursor.take(limits.within(limits.NAME_LENGTH, region.size, "characters in a name"))

    def varints(self, region: Region) -> list[int]:
        limits.within(limits.NAME_LENGTH, region.size, "bytes in a shape")
        end, found = self._seek(region), []
        while self._cursor.tell() < end:
            found.append(self._varint())
        return found

    def _seek(self, region: Region) -> int:
        return self._cursor.seek(region.start - self._cursor.region.start) + region.size

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self._cursor.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value & (1 << 64) - 1
        raise errors.damaged(f"its protobuf has an endless number at byte {self._cursor.tell():,}")


def fixed_values(values: list[Value]) -> Iterator[bytes]:
    """The bytes of a repeated float or double."""
    for value in values:
        if isinstance(value, Region):
            yield from value.blocks()


def varint_values(values: list[Value], width: int) -> Iterator[bytes]:
    """A repeated integer as little-endian numbers of `width` bytes."""
    import numpy as np

    for value in values:
        if isinstance(value, int):
            yield value.to_bytes(8, "little")[:width]
            continue
        rest = b""
        for block in value.blocks(1 << 18):
            data = np.frombuffer(rest + block, np.uint8)
            ends = np.flatnonzero(data < 0x80) + 1
            if not ends.size:
                raise errors.damaged("its protobuf has an endless number")
            starts, rest = np.concatenate([[0], ends[:-1]]), data[ends[-1] :].tobytes()
            shifts = 7 * (np.arange(ends[-1]) - np.repeat(starts, ends - starts))
            digits = (data[: ends[-1]] & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
            yield np.bitwise_or.reduceat(digits, starts).astype(f"<u{width}").tobytes()
