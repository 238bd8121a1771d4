"""A file that was compressed as a whole, such as a .tar.gz, or what joblib writes with `compress`."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from tensorsan import _imports
from tensorsan._files import errors, kinds, limits, scratch
from tensorsan._files.listing import Listing
from tensorsan._files.regions import BLOCK_BYTES, Region, in_memory

# Every format shows in this many, a tar too.
_SIGNATURE_BYTES = 512


class _Codec(NamedTuple):
    new: Callable[[], Any]
    """Makes the decoder of one frame."""
    decode: Callable[[Any, bytes], Iterator[bytes]]
    """Yields all that a decoder makes of some input."""
    input_bytes: int = 1 << 16


def read(region: Region, listing: Listing, name: str) -> None:
    head = region.head(kinds.HEAD_BYTES)
    codec = next(codec for signature, codec in _CODECS.items() if head.startswith(signature))
    produce = partial(_decoded, region, codec)
    try:
        start = _start_of(produce())
    except Exception as error:
        raise kinds.NotUnpackedError(head, errors.cause_of(error)) from None
    # A compressed log is passed over without being unpacked.
    kinds.choose_reader(in_memory(start))
    kinds.read(scratch.unpacked(produce, listing), listing, name)


def _start_of(blocks: Iterator[bytes]) -> bytes:
    start = bytearray()
    try:
        while len(start) < limits.FIRST_LINE_BYTES + kinds.HEAD_BYTES and (block := next(blocks, None)) is not None:
            start += block
    except errors.UnreadableError:
        # A log that is still being written has no end yet. A checkpoint meets the error again when it is unpacked.
        if len(start) < _SIGNATURE_BYTES:
            raise
    return bytes(start)


def _decoded(region: Region, codec: _Codec) -> Iterator[bytes]:
    """Parallel compressors write many frames, and some writers pad a frame with zeros."""
    decoder = None
    for data in region.blocks(codec.input_bytes):
        while data := data if decoder else data.lstrip(b"\0"):
            decoder = decoder or codec.new()
            try:
                yield from codec.decode(decoder, data)
            except MemoryError:
                raise
            except Exception as error:  # each library has its own
                if "Memory usage limit" in str(error):
                    limits.within(limits.DECODER_BYTES, limits.DECODER_BYTES + 1, "bytes of memory for a decoder")
                raise errors.damaged(f"its compressed data is wrong ({error})") from None
            data, decoder = (decoder.unused_data or b"", None) if decoder.eof else (b"", decoder)
    if decoder:
        raise errors.cut_short(1)


def _inflate(decoder: Any, data: bytes) -> Iterator[bytes]:
    while not decoder.eof and (block := decoder.decompress(data, BLOCK_BYTES)):
        yield block
        data = decoder.unconsumed_tail


def _in_blocks(decoder: Any, data: bytes) -> Iterator[bytes]:
    while not decoder.eof and (block := decoder.decompress(data, BLOCK_BYTES)):
        yield block
        data = b""


def _at_once(decoder: Any, data: bytes) -> Iterator[bytes]:
    yield decoder.decompress(data)


def _lz4() -> Any:
    if not _imports.is_installed("lz4"):
        raise errors.UnreadableError("reading it needs lz4: pip install lz4")
    return import_module("lz4.frame").LZ4FrameDecompressor()


# Python may be built without bz2 or lzma, so they are imported on first use.
_LZMA = _Codec(lambda: import_module("lzma").LZMADecompressor(memlimit=limits.DECODER_BYTES), _in_blocks)
_CODECS = {
    b"\x1f": _Codec(partial(zlib.decompressobj, 16 + zlib.MAX_WBITS), _inflate),
    b"\x78": _Codec(zlib.decompressobj, _inflate),
    b"BZ": _Codec(lambda: import_module("bz2").BZ2Decompressor(), _in_blocks),
    b"\xfd": _LZMA,
    b"\x5d": _LZMA,
    b"\x04": _Codec(_lz4, _in_blocks),
    # zstandard takes no limit on its output, but makes at most 32 MiB of 1 KiB.
    b"\x28": _Codec(lambda: errors.require("zstandard", "zstd").ZstdDecompressor().decompressobj(), _at_once, 1 << 10),
}
