"""Lists an array that a NumPy dtype describes, for every format that stores those."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorsan import formats
from tensorsan._files import errors, limits
from tensorsan._files.extents import Extent, stored_as, strided
from tensorsan._files.listing import Listing, joined
from tensorsan._files.regions import Region, decoded
from tensorsan._views.piece import Index
from tensorsan._views.strided import dense_strides
from tensorsan.formats import Format

Type = np.dtype[Any] | Format
"""A Format stands for one of ml_dtypes' types, which give a byte to each value of under 8 bits."""
Block = tuple[Region, Index, Index]
"""Where a box of an array's values lies, its shape, and the index at which it starts. It may overhang the array."""

LARGE_CHUNK_BYTES = 8 << 20
"""A library decodes a chunk whole, so one of more bytes is decoded here, in pieces, if its codec allows."""

_TEXT_AND_TIME = "SUTmM"
_BOX_BYTES = 4 << 20


def item_bytes(dtype: Type) -> int:
    return max(dtype.bits // 8, 1) if isinstance(dtype, Format) else dtype.itemsize


def add_array(listing: Listing, name: str, region: Region, dtype: Type, shape: Index, fortran: bool = False) -> None:
    add_blocks(listing, name, [(region, shape, (0,) * len(shape))], dtype, shape, fortran)


def add_blocks(
    listing: Listing, name: str, blocks: list[Block], dtype: Type, shape: Index, fortran: bool = False
) -> None:
    """Each numeric field of a structured array is a tensor."""
    bits = 8 * item_bytes(dtype)
    for field, offset, inner, inner_strides, format, big_endian in _fields(listing, name, dtype, 0, (), ()):
        stored = stored_as(format, big_endian, packed=False)
        parts: list[Extent] = []
        for region, box, origin in blocks:
            strides = dense_strides(box[::-1], bits)[::-1] if fortran else dense_strides(box, bits)
            extent = strided(region, stored, _inside(shape, box, origin) + inner, strides + inner_strides, offset)
            parts.append(extent._replace(origin=origin + (0,) * len(inner)))
        listing.add_parts(field, format.name, shape + inner, parts)


def _fields(
    listing: Listing, name: str, dtype: Type, offset: int, shape: Index, strides: Index
) -> Iterator[tuple[str, int, Index, Index, Format, bool]]:
    if isinstance(dtype, Format):
        yield name, offset, shape, strides, dtype, False
    elif dtype.subdtype:
        inner = dense_strides(dtype.shape, 8 * dtype.base.itemsize)
        yield from _fields(listing, name, dtype.base, offset, shape + dtype.shape, strides + inner)
    elif dtype.fields is not None:
        for key in dtype.names or ():
            field, at = dtype.fields[key][:2]
            yield from _fields(listing, joined(name, key), field, offset + 8 * at, shape, strides)
    elif dtype.kind == "V" and dtype.itemsize == 2:
        listing.warn("its type was lost in saving, and was taken to be bfloat16", name)
        yield name, offset, shape, strides, formats.get("bfloat16"), False
    elif dtype.kind not in _TEXT_AND_TIME and dtype.itemsize:
        try:
            yield name, offset, shape, strides, formats.get(dtype), dtype.byteorder == ">"
        except ValueError:
            lost = "its type was lost in saving, as NumPy loses those of float8; save it in another file format"
            listing.fail(lost if dtype.kind == "V" else f"its type {dtype} is unknown to tensorsan", name)


def boxes(shape: Index, chunk: Index, item: int, read: Callable[[tuple[slice, ...]], Any]) -> list[Block]:
    """Cut an array that only its library can decode into boxes of whole chunks. `read` returns one as an ndarray."""
    limits.within(limits.CHUNK_BYTES, math.prod(chunk) * item, "bytes in a compressed chunk")
    box = [max(min(length, side), 1) for length, side in zip(shape, chunk, strict=True)]
    for axis in reversed(range(len(shape))):
        box[axis] = max(min(box[axis] * max(_BOX_BYTES // (math.prod(box) * item), 1), shape[axis]), 1)
    blocks: list[Block] = []
    for origin in origins(shape, box):
        sides = _inside(shape, box, origin)
        slices = tuple(slice(at, at + side) for at, side in zip(origin, sides, strict=True))
        blocks.append((decoded(partial(_bytes_of, read, slices), math.prod(sides) * item), sides, origin))
    return blocks


def streamed(decode: Callable[[], Iterator[bytes]], shape: Index, chunk: Index, origin: Index, item: int) -> Block:
    """A compressed chunk that `decode` yields in pieces."""
    sides, strides = _inside(shape, chunk, origin), dense_strides(chunk, item)
    last = sum((side - 1) * stride for side, stride in zip(sides, strides, strict=True))
    size = math.prod(chunk) * item
    return decoded(partial(_to_its_end, decode, last, size), size), chunk, origin


def _to_its_end(decode: Callable[[], Iterator[bytes]], last: int, size: int) -> Iterator[bytes]:
    """Nobody asks for what follows the array's last value, at byte `last`, but the checksum comes only after that."""
    pieces, made = decode(), 0
    for piece in pieces:
        made += len(piece)
        if made <= last:
            yield piece
            continue
        while made <= size and (more := next(pieces, None)) is not None:
            made += len(more)
        if made != size:
            raise errors.damaged(f"a chunk does not decode to its {size:,} bytes")
        yield piece


def origins(shape: Index, box: Sequence[int]) -> Iterator[Index]:
    """The first index of each of the boxes that cover an array."""
    return itertools.product(*(range(0, length, side) for length, side in zip(shape, box, strict=True)))


def _inside(shape: Index, box: Sequence[int], origin: Index) -> Index:
    """The shape of the part of a box that lies in the array."""
    return tuple(min(side, length - at) for length, side, at in zip(shape, box, origin, strict=True))


def _bytes_of(read: Callable[[tuple[slice, ...]], Any], slices: tuple[slice, ...]) -> Iterator[Any]:
    yield np.ascontiguousarray(read(slices)).reshape(-1).view(np.uint8)
