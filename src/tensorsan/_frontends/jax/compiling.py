"""Keeps the kernels that a replay compiles on disk, and shows how far a slow replay has come."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorsan._cache import cache_directory
from tensorsan._frontends.jax import private
from tensorsan._patching import SharedPatches, wrap
from tensorsan._report.atomic import write_atomically
from tensorsan._streams import ignoring_write_errors

_QUIET_SECONDS = 2.0
_LOG_SECONDS = 15.0
"""Between the lines in a log, which cannot be written over."""
_REDRAW_SECONDS = 0.2
_MOST_BYTES = 2**22
"""Of one kernel. A larger one holds the program's data as a constant."""
_MOST_FILES = 8192


class _Replay:
    def __init__(self, name: str) -> None:
        self.name, self.ops, self.compiled, self.loaded = name, 0, 0, 0
        self._began = time.monotonic()
        self._on_terminal = _is_terminal()
        self._due = self._began + (_QUIET_SECONDS if self._on_terminal else _LOG_SECONDS)
        self._drawn = False

    def show(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due, self._drawn = now + (_REDRAW_SECONDS if self._on_terminal else _LOG_SECONDS), self._on_terminal
        counts = f"{self.ops:,} ops, {self.compiled:,} compiled, {self.loaded:,} cached, {now - self._began:.0f} s"
        line = f"tensorsan: running {self.name[:20]} op by op: {counts}"
        _write(f"\r{line}\x1b[K" if self._on_terminal else f"{line}\n")

    def erase(self) -> None:
        if self._drawn:
            _write("\r\x1b[K")


class _Current(threading.local):
    replay: _Replay | None = None


_current = _Current()


@contextlib.contextmanager
def replaying(name: str) -> Iterator[None]:
    """For a block in which this thread runs the primitives of a function one by one."""
    outer, replay = _current.replay, _Replay(name)
    _current.replay = replay
    _PATCHES.acquire()
    try:
        yield
    finally:
        _PATCHES.release()
        _current.replay = outer
        replay.erase()


def count_op() -> None:
    if replay := _current.replay:
        replay.ops += 1
        replay.show()


def _caching(compile: Callable[..., Any]) -> Callable[..., Any]:
    def load_or_compile(*args: Any, **kwargs: Any) -> Any:
        if (replay := _current.replay) is None:
            return compile(*args, **kwargs)
        request = file = None
        # Whatever is wrong with the cache, compiling still works.
        with contextlib.suppress(Exception):
            if request := private.CompileRequest.of(compile, args, kwargs):
                file = cache_directory() / "jax" / request.key()
                kernel = request.load(_checked(file.read_bytes()))
                replay.loaded += 1
                return kernel
        kernel = compile(*args, **kwargs)
        replay.compiled += 1
        if file is not None:
            with contextlib.suppress(Exception):
                _store(file, kernel.serialize())
        return kernel

    return load_or_compile


def _checked(content: bytes) -> bytes:
    """A damaged kernel could crash the program."""
    if _checksum(content[4:]) != content[:4]:
        raise ValueError("the file is damaged")
    return content[4:]


def _checksum(kernel: bytes) -> bytes:
    return zlib.crc32(kernel).to_bytes(4)


def _store(file: Path, kernel: bytes) -> None:
    if len(kernel) > _MOST_BYTES:
        return
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _prune(file.parent)
    write_atomically(file, [_checksum(kernel), kernel])


@functools.cache
def _prune(folder: Path) -> None:
    """Once in a process: remove the older half of a cache that is full."""
    if len(files := list(os.scandir(folder))) > _MOST_FILES:
        for file in sorted(files, key=lambda each: each.stat().st_mtime)[: len(files) // 2]:
            os.unlink(file)


def _is_terminal() -> bool:
    try:
        return bool(sys.stderr) and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):
        return False


def _write(text: str) -> None:
    if sys.stderr:
        with ignoring_write_errors():
            sys.stderr.write(text)
            sys.stderr.flush()


def _install(undos: list[Callable[[], object]]) -> None:
    if hasattr(*private.COMPILE):
        undos.append(wrap(*private.COMPILE, _caching))


_PATCHES = SharedPatches(_install)
