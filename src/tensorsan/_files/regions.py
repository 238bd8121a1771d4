"""Where bytes come from: a file, a decoder's output, or a region of either.

Nothing is mapped. A mapped file that shrinks kills the process, and its pages count as resident.
"""

from __future__ import annotations

import io
import os
import stat
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tensorsan._files import errors

BLOCK_BYTES = 1 << 20


class File:
    """Holds no descriptor, since a checkpoint may have more files than a process may open."""

    has_checksums = False
    """Whether the census should take the CRC of what it reads from here."""

    def __init__(self, path: str) -> None:
        self.path = path
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise errors.UnreadableError("not a regular file")
        self.size = status.st_size
        self._version = status.st_size, status.st_mtime_ns

    def open(self) -> io.RawIOBase:
        return io.FileIO(self.path, "r")

    def whole(self) -> Region:
        return Region(self, 0, self.size)

    def change(self) -> str | None:
        """Say what has happened to the file since it was listed."""
        try:
            status = os.stat(self.path)
        except OSError:
            return "it was removed during the scan"
        if status.st_size < self.size:
            return f"it shrank during the scan, from {self.size:,} to {status.st_size:,} bytes"
        return None if (status.st_size, status.st_mtime_ns) == self._version else "it was written to during the scan"


class Stream:
    """Bytes that are made in order, such as by a decompressor. To go back is to start again."""

    has_checksums = False

    def __init__(self, produce: Callable[[], Iterable[Any]]) -> None:
        self._produce = produce

    def open(self) -> io.RawIOBase:
        return _StreamReader(self._produce)


Source = File | Stream


class Region(NamedTuple):
    source: Source
    start: int
    size: int

    def part(self, offset: int, size: int) -> Region:
        if offset < 0 or size < 0:
            raise errors.damaged("an offset or a length is negative")
        if offset + size > self.size:
            raise errors.cut_short(offset + size - self.size)
        return Region(self.source, self.start + offset, size)

    def after(self, offset: int) -> Region:
        return self.part(offset, max(self.size - offset, 0))

    def open(self) -> Cursor:
        return Cursor(self)

    def head(self, size: int) -> bytes:
        with self.open() as cursor:
            return cursor.take(min(size, self.size))

    def blocks(self, size: int = BLOCK_BYTES) -> Iterator[bytes]:
        with self.open() as cursor:
            for offset in range(0, self.size, size):
                yield cursor.take(min(size, self.size - offset))


def in_memory(data: bytes) -> Region:
    return decoded(lambda: [data], len(data))


def decoded(produce: Callable[[], Iterable[Any]], size: int) -> Region:
    """`produce` yields buffers of bytes, `size` in all."""
    return Region(Stream(produce), 0, size)


class Cursor(io.BufferedReader):
    """A region as a file of its own, for parsers and libraries."""

    def __init__(self, region: Region) -> None:
        super().__init__(_RegionReader(region))
        self.region = region

    def take(self, size: int) -> bytes:
        # A false length must not be allocated.
        if size > BLOCK_BYTES or size < 0:
            self.region.part(self.tell(), size)
        data = self.read(size)
        if len(data) < size:
            raise errors.cut_short(size - len(data))
        return data

    def skip(self, size: int) -> Region:
        """Return the region that was passed."""
        passed = self.region.part(self.tell(), size)
        self.seek(size, os.SEEK_CUR)
        return passed

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))


class _Reader(io.RawIOBase):
    position = 0
    size = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self.position = position
        return position


class _RegionReader(_Reader):
    def __init__(self, region: Region) -> None:
        self._start, self.size = region.start, region.size
        self._raw = region.source.open()

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.size:
            return 0
        self._raw.seek(self._start + self.position)
        count = self._raw.readinto(memoryview(buffer)[: self.size - self.position]) or 0
        self.position += count
        return count

    def close(self) -> None:
        if hasattr(self, "_raw"):
            self._raw.close()
        super().close()


class _StreamReader(_Reader):
    def __init__(self, produce: Callable[[], Iterable[Any]]) -> None:
        self._produce = produce
        self._rewind()

    def _rewind(self) -> None:
        self._blocks: Iterator[Any] | None = None
        self._block, self._block_start = memoryview(b""), 0

    def readinto(self, buffer: Any) -> int:
        if self.position < self._block_start:
            self._rewind()
        self._blocks = self._blocks or iter(self._produce())
        while self.position >= self._block_start + len(self._block):
            if (block := next(self._blocks, None)) is None:
                return 0
            self._block_start += len(self._block)
            self._block = memoryview(block)
        piece = self._block[self.position - self._block_start :][: len(buffer)]
        buffer[: len(piece)] = piece
        self.position += len(piece)
        return len(piece)

    def close(self) -> None:
        self._rewind()
        super().close()
