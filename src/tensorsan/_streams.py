"""Writing to a stdout or stderr that may be closed or full, which must never end a program or change its status."""

from __future__ import annotations

import io
import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


def print_to_stderr(text: str) -> None:
    """Print a line, or drop it if stderr cannot take it. It is safe inside the user's own process."""
    # With descriptor 2 closed, sys.stderr is None, and `print` would write to stdout.
    if (stream := sys.stderr) is not None:
        with ignoring_write_errors():
            stream.write(f"{text}\n")


@contextmanager
def ignoring_write_errors() -> Iterator[None]:
    """What the block fails to write to stdout or stderr is dropped. The program's own writes still fail as before."""
    with _without_sigpipe():
        # Text that is stuck in a buffer already is the program's, and so is the error that it will get.
        working = [stream for stream in (sys.stderr, sys.stdout, sys.__stderr__) if _flush(stream)]
        with suppress(OSError, ValueError):  # a closed file object raises ValueError
            yield
        for stream in working:
            if not _flush(stream):
                _drop_buffered_text(stream)


@contextmanager
def _without_sigpipe() -> Iterator[None]:
    """A program may have restored this signal's default action, which is to kill it."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        yield
    finally:
        if signal.SIGPIPE not in blocked:
            if signal.SIGPIPE in signal.sigpending():
                signal.sigwait([signal.SIGPIPE])
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPIPE])


def _flush(stream: Any) -> bool:
    try:
        stream.flush()
    except Exception:  # the stream may be None, or any object of the program's
        return False
    return True


def _drop_buffered_text(stream: Any) -> None:
    """Python would try to write it again at exit, and exit with 120. A buffer can only be emptied by flushing it."""
    with suppress(AttributeError):
        raw = stream.buffer.raw
        raw.write = len
        _flush(stream)
        del raw.write


class _Descriptor(io.FileIO):
    """It keeps the error of a write that fails, and does not raise it."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            # None means a full pipe that another process has made non-blocking.
            while (written := super().write(data)) is None:
                select.select([], [self], [])
        except OSError as error:
            self.error = error
            return len(data)
        return written


def protect_standard_streams() -> None:
    """For tensorsan's own process: from now on no write to stdout or stderr raises, whichever library makes it."""
    # The next file to be opened would take the number of a closed descriptor. No child inherits these stand-ins.
    while (spare := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(spare)
    for number, name in ((1, "stdout"), (2, "stderr")):
        if (stream := getattr(sys, name)) is getattr(sys, f"__{name}__"):
            _flush(stream)
            buffer = io.BufferedWriter(_Descriptor(number, "w", closefd=False))
            encoding = getattr(stream, "encoding", None)
            by_line = stream is None or stream.line_buffering or stream.write_through
            setattr(sys, name, io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=by_line))


def stdout_error() -> OSError | None:
    """Flush a protected stdout, and return the error that it has met, if any."""
    _flush(sys.stdout)
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return raw.error if isinstance(raw, _Descriptor) else None
