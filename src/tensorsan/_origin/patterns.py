"""The two ways to say that births are deliberate: `--ignore` patterns and `ts.ignore` blocks."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tensorsan._origin.tape import Place


class LinePattern(NamedTuple):
    file: str
    line: int | None

    def matches(self, place: Place) -> bool:
        return any(
            self.line in (None, frame.line) and (_fits(frame.file, self.file) or _fits(frame.file, f"*/{self.file}"))
            for frame in place.frames
        )


class ModulePattern(NamedTuple):
    path: str

    def matches(self, place: Place) -> bool:
        if place.node is not None and _fits(place.node, self.path):
            return True
        path = place.module()
        return path is not None and (_fits(path, self.path) or _fits(path, f"{self.path}.*"))


def parse(pattern: str) -> LinePattern | ModulePattern:
    """Read `encoder.block.*`, `train.py:21` or `losses.py`."""
    if not isinstance(pattern, str):
        raise TypeError(f"an ignore pattern is a string, not {pattern!r}")
    file, colon, line = pattern.strip().rpartition(":")
    if not colon or line.endswith(".py"):
        file, line = pattern.strip(), ""
        if file and not file.endswith(".py"):
            return ModulePattern(file)
    if not file or (colon and not pattern.strip().endswith(".py") and not (line.isdecimal() and int(line) > 0)):
        raise ValueError(
            f"{pattern!r} is no ignore pattern: give a module (encoder.block.*), a file (losses.py) or a line "
            "(train.py:21)"
        )
    file = os.path.abspath(file) if file.startswith("..") else os.path.normpath(file)
    return LinePattern(file, int(line) if line else None)


def checked(ignore: Iterable[str]) -> tuple[str, ...]:
    """The `ignore` argument of a public function: one pattern or several, refused now if any is malformed."""
    patterns = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    for pattern in patterns:
        parse(pattern)
    return patterns


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


class _Depth(threading.local):
    depth = 0


class _Blocks:
    anywhere = False
    """Whether `ignore` was ever used, which is quicker to ask than a thread's own state."""
    here = _Depth()

    def __init__(self) -> None:
        self.scopes: list[Callable[[], contextlib.AbstractContextManager[object]]] = []
        """What a source enters with each block."""


ignore_blocks = _Blocks()


@contextlib.contextmanager
def ignore() -> Iterator[None]:
    """Declare the non-finite values that are born in this block, and in its derivative, to be deliberate."""
    ignore_blocks.anywhere = True
    ignore_blocks.here.depth += 1
    try:
        with contextlib.ExitStack() as stack:
            for scope in ignore_blocks.scopes:
                stack.enter_context(scope())
            yield
    finally:
        ignore_blocks.here.depth -= 1
