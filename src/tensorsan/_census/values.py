"""Reads a piece's values as NumPy numbers, for people to look at."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tensorsan._census import cuda
from tensorsan._census.backends import lane_of
from tensorsan._views import Foreign, Index, Piece, StridedView, decode

if TYPE_CHECKING:
    from numpy.typing import NDArray

CHUNK_VALUES = 1 << 20


def all_values(piece: Piece) -> list[Any]:
    """Return a small piece's values in row-major order, with None for places that are not part of it."""
    values = np.full(piece.shape, None)
    for origin, chunk in piece.chunks(CHUNK_VALUES):
        region: Any = tuple(slice(start, start + length) for start, length in zip(origin, chunk.shape, strict=True))
        values[(*region, ...)] = _read(chunk)
    if (kept := piece.kept()) is not None:
        values[~kept] = None
    return values.reshape(-1).tolist()  # type: ignore[no-any-return]


def values_by_chunk(piece: Piece) -> Iterator[NDArray[Any]]:
    """Yield all the values, flat and in no particular order, in bounded memory."""
    for _, chunk in piece.chunks(CHUNK_VALUES):
        kept = chunk.kept()
        yield _read(chunk).reshape(-1) if kept is None else _read(chunk)[kept]


def _read(chunk: Piece) -> NDArray[Any]:
    if isinstance(chunk, Foreign):
        library, integers = chunk.library, f"int{max(chunk.format._part_bits, 32)}"
        with library.working_on(chunk.array):
            return decode(chunk.format, [library.download(library.cast(part, integers)) for part in chunk.patterns()])
    view = cast("StridedView", chunk)
    base = int.from_bytes(_bytes(view, view.address, 8), "little") if view.indirect else view.address
    low, high = view.reach()
    memory = _bytes(view, base + low // 8, (high + 7) // 8 - low // 8)
    first = view.offset - low // 8 * 8
    strides = tuple(stride * view.storage.stride_bits for stride in view.strides)
    if view.storage.packed:
        return decode(view.format, [_unpack(np.frombuffer(memory, np.uint8), first, view.shape, strides)])
    width = max(view.format._part_bits // 8, 1)
    dtype, byte_strides = f"{'>' if view.storage.swapped else '<'}u{width}", [stride // 8 for stride in strides]
    parts = []
    for part in range(1 + view.format.is_complex):
        patterns = np.ndarray(view.shape, dtype, memory, first // 8 + part * width, byte_strides)
        parts.append(patterns ^ (1 << 8 * width - 1) if view.storage.negated[part] else patterns)
    return decode(view.format, parts)


def _unpack(memory: NDArray[np.uint8], first: int, shape: Index, strides: Index) -> NDArray[Any]:
    bits = first + sum(place * stride for place, stride in zip(np.indices(shape, sparse=True), strides, strict=True))
    both = memory[bits // 8] | memory.take(bits // 8 + 1, mode="clip").astype(np.int64) << 8
    return np.asarray(both >> bits % 8)


def _bytes(view: StridedView, address: int, size: int) -> Any:
    if view.gpu is None:
        return (ctypes.c_char * size).from_address(address)
    gpu, stream = lane_of(view)
    return cuda.device(gpu).read(address, size, stream)
