"""Decoders that make a block at a time, so that memory does not grow with what they decode."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

from tensorsan._files import errors
from tensorsan._files.regions import BLOCK_BYTES, Region


def inflate(stored: Region, size: int, crc: int | None = None) -> Iterator[bytes]:
    """A zip gives the `crc` apart. Without one, the data has zlib's header and checksum around it."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS if crc is None else -zlib.MAX_WBITS)
    blocks = _inflated(stored, inflater)
    made = checksum = 0
    for block in blocks:
        made, checksum = made + len(block), zlib.crc32(block, checksum)
        # Nobody asks for what follows the last block, so the end is checked before that is handed over.
        if made >= size and (
            made > size or next(blocks, None) or not (inflater.eof if crc is None else crc == checksum)
        ):
            raise errors.damaged("its compressed data fails its checksum")
        yield block


def _inflated(stored: Region, inflater: Any) -> Iterator[bytes]:
    for data in stored.blocks(1 << 16):
        while block := inflater.decompress(data, BLOCK_BYTES):
            data = inflater.unconsumed_tail
            yield block


def unzstd(file: Any, extra: str) -> Iterator[bytes]:
    """The first frame of anything that has `read`. `extra` is the one to name if zstandard is missing."""
    yield from errors.require("zstandard", extra).ZstdDecompressor().read_to_iter(file, 4 * BLOCK_BYTES, BLOCK_BYTES)
