"""Takes back what a run of `compare` that is not the last has appended to files.

Only the very bytes that the run wrote are cut off, and only from a file's end, so what another process has appended
meanwhile is never lost. Every Python process of such a run loads this file by its path, so it imports next to nothing.
"""

from __future__ import annotations

import builtins
import io
import os
import stat
import sys
from _weakref import ref
from zlib import crc32

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from tensorsan._patching import MakeWrapper, Undo

    Entry = tuple[str, str, int, int, int]
    """What happened, and the path. For an append also its start, its end and its checksum."""

_FILES = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO
_CREATED, _EMPTIED, _APPENDED, _MOVED = "created", "emptied", "appended", "moved"


class AppendWatch:
    """Sees the files that Python opens. `is_watched` says whether the running thread is one of the run's."""

    def __init__(self, note: Callable[[Entry], object], is_watched: Callable[[], bool] = lambda: True) -> None:
        self._note, self._is_watched = note, is_watched
        self._files: dict[int, ref[Any]] = {}
        self._paths: dict[int, tuple[str, os.stat_result]] = {}
        """By descriptor: those that `os.open` has opened to append."""

    def install(self, wrap: Callable[[Any, str, MakeWrapper], Undo]) -> list[Undo]:
        watchers = (builtins, "open", self._open), (io, "open", self._open), (os, "open", self._open_descriptor)
        movers = (os, "replace", self._move), (os, "rename", self._move)
        return [
            wrap(module, name, lambda original, call=call, home=module.__name__: _StandIn(original, call, home))  # type: ignore[misc]
            for module, name, call in (*watchers, (os, "write", self._write), *movers)
        ]

    def follow_streams(self) -> None:
        """A shell may have opened them with `>>`."""
        for stream in filter(None, (sys.stdout, sys.stderr)):
            self._follow(stream, _appending_path(stream.fileno()))

    def follow_open_files(self) -> None:
        """Those that were opened earlier to append, such as a logger's."""
        import gc

        descriptors = map(int, os.listdir("/proc/self/fd")) if sys.platform == "linux" else ()
        paths = {each: path for each in descriptors if each > 2 and (path := _appending_path(each))}
        for file in [each for each in gc.get_objects() if type(each) in _FILES] if paths else ():
            try:
                if path := paths.get(file.fileno()):
                    file.flush()
                    self._follow(file, path)
            except (OSError, ValueError):  # it is closed, or no file
                continue

    def let_go(self) -> set[str]:
        """Flush the files that are still open, stop following them, and return their paths."""
        paths = {path for descriptor in list(self._paths) if (path := self._path_of(descriptor))}
        raws = []
        for file in filter(None, [each() for each in self._files.values()]):
            try:
                raws.append(_raw_of(file))
                file.flush()
            except (OSError, ValueError):  # it is closed
                continue
        writes = [vars(raw).pop("write", None) for raw in raws if raw is not None and not raw.closed]
        return paths | {write.path for write in writes if write}

    def _open(self, original: Any, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(mode, str) and {"a", "w", "x"} & set(mode) and self._is_watched()):
            return original(file, mode, *args, **kwargs)
        if isinstance(file, int):
            opened = original(file, mode, *args, **kwargs)
            self._follow(opened, self._path_of(file))
            return opened
        is_new = isinstance(file, str | bytes | os.PathLike) and not os.path.exists(file)
        opened = original(file, mode, *args, **kwargs)
        path = self._opened(opened.fileno(), file, is_new=is_new, empties="w" in mode)
        self._follow(opened, path if "a" in mode else None)
        return opened

    def _open_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if not (flags & (os.O_APPEND | os.O_TRUNC) and kwargs.get("dir_fd") is None and self._is_watched()):
            return original(path, flags, *args, **kwargs)
        is_new = not os.path.exists(path)
        descriptor = original(path, flags, *args, **kwargs)
        real = self._opened(descriptor, path, is_new=is_new, empties=bool(flags & os.O_TRUNC))
        if real and flags & os.O_APPEND:
            self._paths[descriptor] = real, os.fstat(descriptor)
        return descriptor

    def _write(self, original: Any, descriptor: int, data: Any) -> Any:
        count = original(descriptor, data)
        if path := self._path_of(descriptor):
            self.wrote(path, descriptor, data, count)
        return count

    def _move(self, original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if len(args) == 2 and not kwargs and self._is_watched():
            target = os.path.realpath(os.fsdecode(args[1]))
            inside = (os.path.join(folder, name) for folder, _, names in os.walk(target) for name in names)
            for path in filter(os.path.isfile, (target, *sorted(inside))):
                self._note((_MOVED, path, 0, 0, 0))

    def wrote(self, path: str, descriptor: int, data: Any, count: int) -> None:
        if self._is_watched():
            end = os.lseek(descriptor, 0, os.SEEK_CUR)
            self._note((_APPENDED, path, end - count, end, crc32(bytes(data)[:count])))

    def _opened(self, descriptor: int, name: Any, *, is_new: bool, empties: bool) -> str | None:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            return None
        path = os.path.realpath(os.fsdecode(name))
        if is_new or empties:
            self._note((_CREATED if is_new else _EMPTIED, path, 0, 0, 0))
        return path

    def _path_of(self, descriptor: int) -> str | None:
        """The descriptor may have been closed, and its number given to another file."""
        path, status = self._paths.get(descriptor, (None, None))
        try:
            return path if status and os.path.samestat(status, os.fstat(descriptor)) else None
        except OSError:
            return None

    def _follow(self, file: Any, path: str | None) -> None:
        if path and isinstance(raw := _raw_of(file), io.FileIO):
            # The buffers above it look this method up on the instance.
            vars(raw)["write"] = _NotedWrite(self, ref(raw), path)
            self._files[id(file)] = ref(file)


class _NotedWrite:
    def __init__(self, watch: AppendWatch, raw: ref[Any], path: str) -> None:
        self._watch, self._raw, self.path = watch, raw, path

    def __call__(self, data: Any) -> int:
        raw: Any = self._raw()
        count = io.FileIO.write(raw, data)
        self._watch.wrote(self.path, raw.fileno(), data, count)
        return count


class _StandIn:
    """Like the built-in function that it stands for, and unlike one in Python, a class does not make it a method."""

    def __init__(self, original: Any, call: Callable[..., Any], module: str) -> None:
        self.__wrapped__, self._call = original, call
        self.__module__, self.__doc__ = module, original.__doc__
        self.__name__ = self.__qualname__ = original.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__wrapped__, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """Libraries look for the function in sets, such as `os.supports_dir_fd`."""
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> str:
        return str(self.__name__)


def keep_journal(path: str, wrap: Callable[[Any, str, MakeWrapper], Undo]) -> None:
    """In one process of a command. Each entry is written at once, since the process may be killed."""
    plain_open = io.open

    def note(entry: Entry) -> None:
        try:
            with plain_open(path, "ab", buffering=0) as journal:
                journal.write(f"{entry!a}\n".encode())
        except OSError:  # it has outlived the launcher
            return

    watch = AppendWatch(note)
    watch.install(wrap)
    watch.follow_streams()


def read_journal(path: str) -> list[Entry]:
    import ast

    with open(path, "rb") as journal:
        return [ast.literal_eval(line.decode()) for line in journal if line.endswith(b"\n")]


def written_parts(entries: Iterable[Entry]) -> dict[str, int]:
    """The path of each file that the run wrote, with the position from which it did."""
    starts: dict[str, int] = {}
    for _, path, start, _, _ in entries:
        starts[path] = min(start, starts.get(path, start))
    return starts


def take_back(entries: Iterable[Entry], still_open: Iterable[str] = ()) -> None:
    """A file that the run both made and appended to is removed, unless it is `still_open`."""
    first: dict[str, str] = {}
    appends: dict[str, dict[int, tuple[int, int]]] = {}
    for what, path, start, end, checksum in entries:
        if what != _MOVED:
            first.setdefault(path, what)
        if what == _APPENDED and end > start:
            appends.setdefault(path, {})[end] = start, checksum
    for path, by_end in appends.items():
        # The run has replaced what was there, and so will the next.
        if first[path] == _EMPTIED:
            continue
        try:
            _cut_off(path, by_end)
            if first[path] == _CREATED and not by_end and path not in still_open:
                os.remove(path)
        except OSError:  # the run has moved or removed it
            continue


def _cut_off(path: str, by_end: dict[int, tuple[int, int]]) -> None:
    """Takes each append that it cuts off out of `by_end`."""
    with open(path, "r+b", buffering=0) as file:
        size = end = file.seek(0, os.SEEK_END)
        while end in by_end:
            start, checksum = by_end[end]
            file.seek(start)
            if crc32(file.read(end - start)) != checksum:
                break
            del by_end[end]
            end = start
        if end < size and file.seek(0, os.SEEK_END) == size:
            file.truncate(end)
        elif end < size:
            by_end[size] = end, 0


def _raw_of(file: Any) -> Any:
    buffer = getattr(file, "buffer", file)
    return getattr(buffer, "raw", buffer)


def _appending_path(descriptor: int) -> str | None:
    import fcntl

    try:
        appends = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND and stat.S_ISREG(os.fstat(descriptor).st_mode)
        return os.readlink(f"/proc/self/fd/{descriptor}") if appends else None
    except OSError:
        return None
