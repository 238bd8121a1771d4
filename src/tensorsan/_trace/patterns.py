"""Ignore patterns, which suppress births, and `ts.ignore` blocks, which declare them deliberate."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tensorsan._render.phrases import installed_path
from tensorsan._trace.places import Place
from tensorsan._trace.project import Project, SettingsError, find


class LinePattern(NamedTuple):
    file: str
    line: int | None
    folder: str | None = None
    """The project's folder, where the path starts. Without one, it may be any ending of a file's path."""

    def matches(self, place: Place) -> bool:
        return any(self.line in (None, frame.line) and self._names(frame.file) for frame in place.frames)

    def _names(self, file: str) -> bool:
        if self.folder is None:
            return _fits(file, self.file) or _fits(file, f"*/{self.file}")
        return any(_fits(path, self.file) for path in paths_of(file, self.folder))


class ModulePattern(NamedTuple):
    path: str

    def matches(self, place: Place) -> bool:
        if place.node is not None and _fits(place.node, self.path):
            return True
        path = place.module()
        return path is not None and (_fits(path, self.path) or _fits(path, f"{self.path}.*"))


Pattern = LinePattern | ModulePattern


@dataclass(frozen=True)
class Suppressions:
    """The patterns that a call or a command was given, and the project's. Iterating gives the first kind."""

    given: tuple[str, ...] = ()
    project: Project | None = None
    """None where the project's settings do not apply, as in a guard's replay."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.given)

    def parsed(self) -> list[tuple[str, Pattern]]:
        """Each pattern, after its text."""
        return [*((text, parse(text)) for text in self.given), *(_parse_table(self.project) if self.project else ())]


def parse(pattern: str, folder: str | None = None) -> Pattern:
    """Read `encoder.block.*`, `train.py:21` or `losses.py`. A colon in a name is written `[:]`."""
    if not isinstance(pattern, str):
        raise TypeError(f"an ignore pattern is a string, not {pattern!r}")
    file, colon, line = pattern.strip().rpartition(":")
    if not colon or line.endswith(".py") or (file.endswith("[") and line.startswith("]")):
        file, line = pattern.strip(), ""
        if file and not file.endswith(".py"):
            return ModulePattern(file)
    if not file or (colon and not pattern.strip().endswith(".py") and not (line.isdecimal() and int(line) > 0)):
        raise ValueError(
            f"{pattern!r} is no ignore pattern: give a module (encoder.block.*), a file (losses.py) or a line "
            "(train.py:21)"
        )
    file = os.path.abspath(file) if folder is None and file.startswith("../") else os.path.normpath(file)
    return LinePattern(file, int(line) if line else None, folder)


def checked(ignore: Iterable[str], project: Project | None = None) -> Suppressions:
    """The `ignore` argument of a public function, with the project's entries. Any malformed one is refused now."""
    if isinstance(ignore, Suppressions):
        return ignore
    suppressions = Suppressions((ignore,) if isinstance(ignore, str) else tuple(ignore), project or find())
    suppressions.parsed()
    return suppressions


@functools.lru_cache(maxsize=16)
def _parse_table(project: Project) -> tuple[tuple[str, Pattern], ...]:
    try:
        return tuple((text, parse(text, project.folder)) for text in project.ignore)
    except ValueError as error:
        raise SettingsError(f"{project.file}: [tool.tensorsan] ignore: {error}") from None


@functools.lru_cache(maxsize=4096)
def paths_of(file: str, folder: str) -> tuple[str, ...]:
    """The paths by which the project in `folder` can name a file. The first is the same on every machine."""
    if file.startswith("<"):
        return (file,)
    try:
        whole = os.path.abspath(file)
    except FileNotFoundError:  # the working folder has been deleted
        whole = os.path.join(folder, file)
    relative = os.path.relpath(whole, folder), os.path.relpath(Path(whole).resolve(), Path(folder).resolve())
    paths = installed_path(whole), *sorted(relative, key=lambda path: path.startswith("../")), whole
    return tuple(filter(None, paths))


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
