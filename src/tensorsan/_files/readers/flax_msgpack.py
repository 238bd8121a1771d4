"""Flax's msgpack: a tree whose arrays are msgpack extensions.

The msgpack library reads the tree. It would load an extension whole, up to 1 GiB, so those are left in the file.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import msgpack
import numpy as np

from tensorsan import formats
from tensorsan._files import errors, kinds, limits, scratch
from tensorsan._files.extents import as_index
from tensorsan._files.listing import Listing, joined
from tensorsan._files.readers import arrays
from tensorsan._files.regions import Cursor, Region
from tensorsan._views.piece import Index
from tensorsan._views.strided import MAX_AXES

# By a value's first byte.
_MAPS = frozenset({*range(0x80, 0x90), 0xDE, 0xDF})
_LISTS = frozenset({*range(0x90, 0xA0), 0xDC, 0xDD})
_BYTES = {0xC4: ">B", 0xC5: ">H", 0xC6: ">I"}
_LONG_TEXT = {0xDA: ">H", 0xDB: ">I"}
_EXTENSIONS = {0xC7: ">B", 0xC8: ">H", 0xC9: ">I"}
_FIXED_EXTENSIONS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}

_ARRAY, _COMPLEX, _SCALAR, _TIMESTAMP = 1, 2, 3, -1
_CHUNKED = "__msgpack_chunked_array__"
_SMALL_BYTES = 2 * limits.NAME_LENGTH
_VALUES = "values in a msgpack file"


def read(region: Region, listing: Listing, name: str) -> None:
    with scratch.seekable(region, listing).open() as cursor:
        _Tree(cursor, listing).visit(name, 0)
        if rest := region.size - cursor.tell():
            raise errors.damaged(f"{rest:,} bytes follow its msgpack")


class _Tree:
    def __init__(self, cursor: Cursor, listing: Listing) -> None:
        self._cursor, self._listing = cursor, listing
        self._values = 0

    def visit(self, name: str, depth: int) -> None:
        limits.within(limits.NESTING, depth, "levels of nesting")
        limits.within(limits.NAME_LENGTH, len(name), "characters in a name")
        code = self._next_code()
        if code in _MAPS:
            self._map(name, depth)
        elif code in _LISTS:
            for number in range(self._list_length()):
                self.visit(joined(name, number), depth + 1)
        elif code in _LONG_TEXT:
            self._sized(_LONG_TEXT)
        elif code in _BYTES:
            data = self._sized(_BYTES)
            with self._listing.reading(name):
                kinds.read_member(data, self._listing, name, "")
        elif code in _EXTENSIONS or code in _FIXED_EXTENSIONS:
            self._leaf(name)
        elif type(value := self._plain()) is float:
            self._listing.add_number(name, value)

    def _map(self, name: str, depth: int) -> None:
        length = self._map_length()
        for number in range(length):
            key = self._plain()
            if key == _CHUNKED and (number, length) == (0, 3):
                self._chunked(name)
                return
            self.visit(joined(name, key), depth + 1)

    def _leaf(self, name: str) -> None:
        kind, end = self._extension()
        with self._listing.reading(name):
            if kind in (_ARRAY, _SCALAR):
                arrays.add_array(self._listing, name, *self._array(end))
            elif kind == _COMPLEX and self._list_length() == 2:
                self._listing.add_number(name, complex(self._plain(), self._plain()))
            elif kind != _TIMESTAMP:
                raise errors.UnreadableError(f"its msgpack extension {kind} is unknown to tensorsan")
        self._cursor.seek(end)

    def _chunked(self, name: str) -> None:
        """Flax flattens an array of over 1 GiB, and cuts it into chunks."""
        if (self._plain(), self._plain()) != (True, "shape"):
            raise errors.damaged("a chunked array has no shape")
        shape = as_index([self._plain() for _ in self._numbered(MAX_AXES, "axes")])
        if self._plain() != "chunks":
            raise errors.damaged("a chunked array has no chunks")
        blocks: list[arrays.Block] = []
        dtypes, start, size = set(), 0, math.prod(shape)
        for _ in self._numbered(limits.MSGPACK_CHUNKS, "chunks in an array"):
            kind, end = self._extension()
            data, dtype, chunk_shape = self._array(end)
            stop = start + math.prod(chunk_shape)
            if kind != _ARRAY or stop > size:
                raise errors.damaged(f"the chunks of {name} do not fit its shape")
            item = arrays.item_bytes(dtype)
            for first, box, origin in _boxes(shape, start, stop):
                blocks.append((data.part((first - start) * item, math.prod(box) * item), box, origin))
            dtypes.add(dtype)
            start = stop
        if start != size or len(dtypes) != 1:
            raise errors.damaged(f"the chunks of {name} do not fit its shape")
        arrays.add_blocks(self._listing, name, blocks, dtypes.pop(), shape)

    def _numbered(self, most: int, what: str) -> Iterator[None]:
        """Flax stores a tuple as a map from "0", "1" and so on. Yield when the cursor is at each value."""
        for number in range(limits.within(most, self._map_length(), what)):
            if self._plain() != str(number):
                raise errors.damaged("the parts of a chunked array are out of order")
            yield

    def _array(self, end: int) -> tuple[Region, arrays.Type, Index]:
        if self._list_length() != 3:
            raise errors.damaged("an array is not a shape, a type and bytes")
        shape, type_name = as_index(self._plain()), self._plain()
        if self._next_code() not in _BYTES:
            raise errors.damaged("an array has no data")
        data, dtype = self._sized(_BYTES), _dtype(str(type_name))
        is_text = isinstance(dtype, np.dtype) and not dtype.itemsize
        if self._cursor.tell() != end or (data.size != math.prod(shape) * arrays.item_bytes(dtype) and not is_text):
            raise errors.damaged(f"an array of shape {list(shape)} and type {type_name} has {data.size:,} bytes")
        return data, dtype, shape

    def _extension(self) -> tuple[int, int]:
        """Pass its header, and return its type and where it ends."""
        (code,) = self._cursor.take(1)
        if code not in _FIXED_EXTENSIONS and code not in _EXTENSIONS:
            raise errors.damaged("a chunk is no array")
        size = _FIXED_EXTENSIONS.get(code) or self._cursor.unpack(_EXTENSIONS[code])[0]
        (kind,) = self._cursor.unpack("b")
        self._cursor.region.part(self._cursor.tell(), size)
        return kind, self._cursor.tell() + size

    def _sized(self, lengths: dict[int, str]) -> Region:
        return self._cursor.skip(self._cursor.unpack(lengths[self._cursor.take(1)[0]])[0])

    def _next_code(self) -> int:
        self._values = limits.within(limits.MSGPACK_VALUES, self._values + 1, _VALUES)
        if not (ahead := self._cursor.peek(1)):
            raise errors.cut_short(1)
        return ahead[0]

    def _map_length(self) -> int:
        return limits.within(limits.MSGPACK_VALUES, self._small(msgpack.Unpacker.read_map_header), _VALUES)

    def _list_length(self) -> int:
        return limits.within(limits.MSGPACK_VALUES, self._small(msgpack.Unpacker.read_array_header), _VALUES)

    def _plain(self) -> Any:
        """A number, a short string, a key or a shape."""
        return self._small(msgpack.Unpacker.unpack)

    def _small(self, read: Callable[[Any], Any]) -> Any:
        start = self._cursor.tell()
        unpacker = msgpack.Unpacker(self._cursor, read_size=64, max_buffer_size=_SMALL_BYTES, unicode_errors="replace")
        try:
            value = read(unpacker)
        except msgpack.OutOfData:
            raise errors.cut_short(1) from None
        except (ValueError, msgpack.UnpackException):
            raise errors.damaged(f"its msgpack makes no sense at byte {start:,}") from None
        self._cursor.seek(start + unpacker.tell())
        return value


def _dtype(name: str) -> arrays.Type:
    if name.startswith(("str", "bytes", "datetime64", "timedelta64")):
        return np.dtype("S")
    try:
        return formats.get(name)
    except ValueError:
        raise errors.UnreadableError(f"its type {name[:40]} is unknown to tensorsan") from None


def _boxes(shape: Index, start: int, stop: int) -> Iterator[tuple[int, Index, Index]]:
    """Cover a range of a flattened array with boxes. Yield each one's first flat index, its shape and its origin."""
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        origin = tuple(start // step % length for step, length in zip(steps, shape, strict=True))
        axis = next(axis for axis, step in enumerate(steps) if start % step == 0 and step <= stop - start)
        count = min((stop - start) // steps[axis], shape[axis] - origin[axis])
        yield start, (*(1,) * axis, count, *shape[axis + 1 :]), origin
        start += count * steps[axis]
