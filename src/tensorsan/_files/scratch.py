"""Keeps what a decompressor makes in a temporary file, so that readers can seek in it.

To go back in compressed data is to start again, and a tar of many members would take quadratic time. Each thread
keeps only the temporary file that it used last, so a file may be unpacked again when its tensors are counted.
"""

from __future__ import annotations

import io
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorsan._files import errors, limits
from tensorsan._files.listing import Listing
from tensorsan._files.regions import Region, Stream

Produce = Callable[[], Iterable[Any]]


def unpacked(produce: Produce, listing: Listing) -> Region:
    """Run `produce` to its end, and return the bytes that it yields."""

    def within_limit() -> Iterator[Any]:
        for block in produce():
            listing.unpacks(len(block))
            yield block

    return _stored(produce, within_limit, listing)


def seekable(region: Region, listing: Listing) -> Region:
    """The same bytes, for a reader that jumps about in them."""
    return _stored(region.blocks, region.blocks, listing) if type(region.source) is Stream else region


def _stored(produce: Produce, first: Produce, listing: Listing) -> Region:
    scratch = _scratches.setdefault(listing, _Scratch())
    start = scratch.end
    with scratch.lock:
        size = scratch.file().write(start, first())
    # An empty stream takes a byte too, since its start is its key.
    scratch.end += size + 1
    return Region(_Unpacked(produce, scratch, start), start, size)


class _TemporaryFile:
    """Has no name, so nothing is left behind however the process ends. It is closed when its last user lets go."""

    def __init__(self) -> None:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.descriptor = file.fileno()
        self.written: set[int] = set()
        """The starts of the streams that it holds."""

    def write(self, start: int, blocks: Iterable[Any]) -> int:
        position = start
        for block in blocks:
            room = os.fstatvfs(self.descriptor)
            # Some file systems give no sizes at all.
            if room.f_blocks and room.f_bavail * room.f_frsize < len(block) + limits.FREE_BYTES:
                raise errors.UnreadableError(
                    f"{tempfile.gettempdir()} has no room to unpack it; set TMPDIR to a larger disk, or unpack it first"
                )
            rest = memoryview(block)
            while rest:
                count = os.pwrite(self.descriptor, rest, position)
                position, rest = position + count, rest[count:]
        self.written.add(start)
        return position - start


class _Scratch:
    """The streams of one listing lie end to end in one temporary file."""

    def __init__(self) -> None:
        self.end = 0
        self.lock = threading.RLock()
        self._in_use: Callable[[], _TemporaryFile | None] = lambda: None

    def file(self) -> _TemporaryFile:
        file = self._in_use() or _TemporaryFile()
        self._in_use = weakref.ref(file)
        # The thread lets go of its earlier file here, and of this one when the scan's listings go.
        _thread.latest = weakref.WeakKeyDictionary({self: file})
        return file


_scratches: weakref.WeakKeyDictionary[Listing, _Scratch] = weakref.WeakKeyDictionary()
_thread = threading.local()


class _Unpacked(Stream):
    def __init__(self, produce: Produce, scratch: _Scratch, start: int) -> None:
        self._again, self._scratch, self._start = produce, scratch, start

    def open(self) -> io.RawIOBase:
        with self._scratch.lock:
            file = self._scratch.file()
            if self._start not in file.written:
                file.write(self._start, self._again())
        return _Reader(file)


class _Reader(io.RawIOBase):
    """Has a position of its own, since threads share the descriptor."""

    def __init__(self, file: _TemporaryFile) -> None:
        self._files, self._position = [file], 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._files[0].descriptor, [buffer], self._position)
        self._position += count
        return count

    def close(self) -> None:
        self._files.clear()
        super().close()
