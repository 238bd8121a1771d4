"""GGUF, in either byte order. The vocabulary is stepped over, since parsing it takes longer than the scan."""

from __future__ import annotations

import math
import struct
from typing import Any

from tensorsan import formats
from tensorsan._files import errors, limits, names
from tensorsan._files.extents import as_index, dense, stored_as
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers import ggml
from tensorsan._files.regions import Cursor, Region
from tensorsan._views.piece import Index
from tensorsan.layout import align_up

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MOST_AXES = 8
_MOST_STRINGS = 8_000_000


def read(region: Region, listing: Listing, name: str) -> None:
    with region.open() as cursor:
        header = _Header(cursor)
        tensors, keys = header.unpack("QQ")
        listing.expect(tensors)
        limits.within(limits.TENSORS, keys, "keys in a header")
        metadata = {header.text(): header.value(*header.unpack("I")) for _ in range(keys)}
        entries = [header.tensor() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
            raise errors.damaged(f"its alignment, {alignment}, is not a power of two")
        data = align_up(cursor.tell(), alignment)
    for key, value in metadata.items():
        if isinstance(value, float):
            listing.add_number(joined(name, key), value)
    _expect_splits(listing, metadata.get("split.count"))
    end, exact = 0, True
    for offset, key, code, shape in sorted(entries):
        if (kind := ggml.TYPES.get(code)) is None:
            listing.fail(f"its quantized type, {code}, is unknown to tensorsan", joined(name, key))
            exact = False
            continue
        if (shape[-1] if shape else 1) % kind.values:
            raise errors.damaged(f"the rows of {key} do not fill whole blocks of {kind.name}")
        if data + offset < end:
            raise errors.damaged(f"{key} overlaps the tensor before it")
        size = math.prod(shape) // kind.values * kind.bytes
        end = data + offset + size
        if end <= region.size:
            _add(listing, joined(name, key), region.part(data + offset, size), kind, shape, header.order == ">")
    if end > region.size:
        raise errors.cut_short(end - region.size, exact=exact and not end % alignment)


def _add(listing: Listing, name: str, region: Region, kind: ggml.Type, shape: Index, big_endian: bool) -> None:
    if kind.values == 1:
        listing.add(name, dense(region, stored_as(formats.get(kind.format), big_endian), shape))
        return
    scales = ggml.scales_of(region, kind, (*shape[:-1], shape[-1] // kind.values), big_endian)
    listing.add_parts(name, kind.name, shape, [scales], lambda index: (*index[:-2], index[-2] * kind.values))


def _expect_splits(listing: Listing, count: object) -> None:
    if type(count) is int and count > 1:
        siblings = names.sibling_shards(listing.path)
        listing.shards.update({path: [] for path in siblings})
        if len(siblings) != count:
            listing.fail(f"it is one of {count:,} splits, but its name does not lead to the others")


class _Header:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._strings = 0
        (version,) = cursor.unpack("<4xI")
        self.order = "<" if version & 0xFFFF else ">"
        if (version if self.order == "<" else version >> 24) not in (2, 3):
            raise errors.UnreadableError(f"its GGUF version is {version}, and tensorsan reads 2 and 3")

    def unpack(self, layout: str) -> tuple[Any, ...]:
        limits.within(limits.HEADER_BYTES, self._cursor.tell(), "bytes in a header")
        return self._cursor.unpack(self.order + layout)

    def text(self) -> str:
        length = limits.within(limits.NAME_LENGTH, self.unpack("Q")[0], "characters in a name")
        return self._cursor.take(length).decode(errors="backslashreplace")

    def tensor(self) -> tuple[int, str, int, Index]:
        name, (axes,) = self.text(), self.unpack("I")
        *lengths, code, offset = self.unpack(f"{limits.within(_MOST_AXES, axes, 'axes')}QIQ")
        return offset, name, code, as_index(lengths[::-1])

    def value(self, kind: int) -> Any:
        """Return a number, or step over anything else."""
        if kind in _NUMBERS:
            return self.unpack(_NUMBERS[kind])[0]
        self._skip(kind, 1, 0)
        return None

    def _skip(self, kind: int, count: int, depth: int) -> None:
        limits.within(limits.NESTING, depth, "levels of nesting")
        if kind in _NUMBERS:
            size = count * struct.calcsize("=" + _NUMBERS[kind])
            self._cursor.skip(limits.within(limits.HEADER_BYTES, size, "bytes in a header"))
        elif kind == _STRING:
            self._strings = limits.within(_MOST_STRINGS, self._strings + count, "strings in a header")
            self._skip_strings(count)
        elif kind == _ARRAY:
            # An inner array takes about as long to step over as 16 strings.
            self._strings = limits.within(_MOST_STRINGS, self._strings + 16 * count, "strings in a header")
            for _ in range(count):
                inner, length = self.unpack("IQ")
                self._skip(inner, length, depth + 1)
        else:
            raise errors.damaged(f"its header has a value of the unknown type {kind}")

    def _skip_strings(self, count: int) -> None:
        length_at = struct.Struct(self.order + "Q").unpack_from
        while count:
            start, block = self._cursor.tell(), self._cursor.take(8) + self._cursor.peek()
            at, last = 0, len(block) - 8
            while count and at <= last:
                at += 8 + length_at(block, at)[0]
                count -= 1
            self._cursor.region.part(0, limits.within(limits.HEADER_BYTES, start + at, "bytes in a header"))
            self._cursor.seek(start + at)
