"""Gives every run of a program the same standard input."""

from __future__ import annotations

import contextlib
import os
import select
import stat
import tempfile
import threading
from collections.abc import Iterator

_CHUNK = 1 << 16
_TICK_SECONDS = 0.05


class SharedInput:
    """A file is rewound. What comes through a pipe is kept, and read no faster than a run takes it."""

    def __init__(self) -> None:
        mode = os.fstat(0).st_mode
        self._start = os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None
        self._kept = tempfile.TemporaryFile(buffering=0) if stat.S_ISFIFO(mode) else None  # noqa: SIM115

    @contextlib.contextmanager
    def from_the_start(self) -> Iterator[int | None]:
        """The descriptor for one run, or None if it can have the launcher's own."""
        if self._start is not None:
            os.lseek(0, self._start, os.SEEK_SET)
        if self._kept is None:
            yield None
            return
        reading, writing = os.pipe()
        ended = threading.Event()
        feeder = threading.Thread(target=self._feed, args=(self._kept.fileno(), writing, ended), daemon=True)
        feeder.start()
        try:
            yield reading
        finally:
            ended.set()
            feeder.join()
            os.close(reading)

    @staticmethod
    def _feed(kept: int, pipe: int, ended: threading.Event) -> None:
        os.set_blocking(pipe, False)
        position = 0
        while not ended.is_set():
            if chunk := os.pread(kept, _CHUNK, position):
                if select.select([], [pipe], [], _TICK_SECONDS)[1]:
                    position += os.write(pipe, chunk)
            elif select.select([0], [], [], _TICK_SECONDS)[0] and not os.pwrite(kept, os.read(0, _CHUNK), position):
                break
        os.close(pipe)
