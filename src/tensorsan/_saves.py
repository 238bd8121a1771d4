"""Tells whether a program is in the middle of a save, and puts off a stop until the save is done.

A save is a running function of a library, such as `torch.save` or `pickle.dump`, or a file that is open and being
written. `tensorsan run` loads this file by its path into every Python process, so it imports next to nothing.
"""

from __future__ import annotations

import gc
import io
import os
import stat
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

QUIET_SECONDS = 10
"""A file that has not changed for this long is only being kept open, as a lock or a database is."""
LONGEST_SAVE_SECONDS = 1800
"""What still looks like a save after this long is a recording or a loop, which would never end."""

_LIBRARY_FOLDERS = tuple(os.path.join(os.path.dirname(path), "") for path in (os.__file__, __file__))
# Pickle is written in C, and shows on the stack only by what it calls.
_PICKLE_HOOKS = "__reduce__", "__reduce_ex__", "__getstate__", "persistent_id", "reducer_override"
_MODEL_CALLS = "_call_impl", "forward", "backward"
_CLEAN_UP_CALLS = "__exit__", "close", "release"
_PATH_ARGUMENTS = "f", "file", "filename", "filepath", "path"


class SaveWatch:
    """Follows the saves of this process from the moment that it is to stop."""

    def __init__(self) -> None:
        self._began = self._last_saving = time.monotonic()
        self._logs: set[str] | None = None
        self._frames: set[FrameType] = set()
        self._stop: Callable[[], object] | None = None

    def in_process(self) -> bool:
        return self._is_writing() or any(map(is_in_library_save, sys._current_frames().values()))

    def in_thread(self, frame: FrameType | None, *, computing: bool = False) -> bool:
        """While a model is `computing`, the files that are open are its logs."""
        stack = stack_of(frame)
        computing |= any(each.f_code.co_name in _MODEL_CALLS for each in stack)
        if is_in_library_save(frame) or (not computing and self._is_writing()):
            self._last_saving = time.monotonic()
            return True
        # The program's own `save_checkpoint` may be between two files, but its `save_loop` may never return.
        recent = time.monotonic() - self._last_saving < QUIET_SECONDS
        return recent and not computing and any(_is_named_save(each) for each in stack)

    def stop_after_save(self, frame: FrameType, stop: Callable[[], object], *, computing: bool = False) -> None:
        """Call `stop`, which may raise, now or as soon as this thread has finished its save."""
        if not self.in_thread(frame, computing=computing):
            self.cancel()
            stop()
            return
        self._frames, self._stop = set(stack_of(frame)), stop
        # Only a profile function sees the end of a call into C, such as `pickle.dump`.
        sys.setprofile(self._on_event)

    def wait_for_daemon_threads(self) -> None:
        """Python waits for the other threads at exit, but would end these in the middle of their saves."""
        import threading

        daemons = {thread.ident for thread in threading.enumerate() if thread.daemon} - {threading.get_ident()}
        while time.monotonic() - self._began < LONGEST_SAVE_SECONDS and any(
            is_in_library_save(frame) for thread, frame in sys._current_frames().items() if thread in daemons
        ):
            time.sleep(0.05)

    def cancel(self) -> None:
        self._frames, self._stop = set(), None
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, callee: Any) -> None:
        """Stop only at an op, or in a frame that was running at the finding: a finalizer would swallow the error."""
        name = frame.f_code.co_name
        if event == "call":
            if name not in _MODEL_CALLS and name != "__torch_dispatch__":
                return
        elif frame not in self._frames or (event == "c_call" and callee.__name__ in _CLEAN_UP_CALLS):
            return
        elif event == "return":
            self._frames.remove(frame)
            if frame.f_back is None or not _is_returning(frame):
                return
        # The error of a save that failed must not be replaced.
        if event != "c_exception" and sys.exc_info()[0] is None and not self.in_thread(frame) and (stop := self._stop):
            self.cancel()
            stop()

    def files(self) -> list[str]:
        """Those that are being written, newest first. Lines of text stay readable when cut short, and are left out."""
        files = written_files(os.getpid())
        if files and self._logs is None:
            self._logs = _started_text_files()
        return [path for path in files if path not in (self._logs or ())]

    def _is_writing(self) -> bool:
        return time.monotonic() - self._began < LONGEST_SAVE_SECONDS and bool(self.files())


def written_files(pid: int, within: float = QUIET_SECONDS) -> list[str]:
    """The files that a process has open to write, and has changed in the last seconds, newest first. Linux only."""
    folder, changed = f"/proc/{pid}/fd", {}
    try:
        descriptors = [name for name in os.listdir(folder) if int(name) > 2]
    except OSError:
        return []
    for descriptor in descriptors:
        try:
            status = os.stat(f"{folder}/{descriptor}")
            if not (stat.S_ISREG(status.st_mode) and status.st_nlink and time.time() - status.st_mtime < within):
                continue
            path = os.readlink(f"{folder}/{descriptor}")
            with open(f"{folder}info/{descriptor}", "rb") as info:
                flags = int(info.read().partition(b"flags:")[2].split()[0], 8)
        except OSError:  # it was closed meanwhile
            continue
        # Appending destroys nothing. The kernel's own files always look new.
        if flags & os.O_ACCMODE and not flags & os.O_APPEND and not path.startswith(("/proc/", "/sys/")):
            changed[path] = status.st_mtime_ns
    return sorted(changed, key=changed.__getitem__, reverse=True)


def named_paths(frame: FrameType | None) -> list[str]:
    """The paths that the running saves were given, innermost first. An inner one may be a temporary name."""
    saves = [each.f_locals for each in stack_of(frame) if _is_library_save(each)]
    given = [names.get(name) for names in saves for name in _PATH_ARGUMENTS]
    given += [each for names in saves if type(names.get("args")) is tuple for each in names["args"]]
    paths = [getattr(each, "name", None) if isinstance(each, io.IOBase) else each for each in given]
    return [os.path.abspath(path) for path in paths if isinstance(path, str | os.PathLike)]


def is_in_library_save(frame: FrameType | None) -> bool:
    return any(_is_library_save(each) or each.f_code.co_name in _PICKLE_HOOKS for each in stack_of(frame))


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """Innermost first."""
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    return stack


def _is_library_save(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return _is_named_save(frame) and ("-packages" + os.sep in file or file.startswith(_LIBRARY_FOLDERS))


def _is_named_save(frame: FrameType) -> bool:
    """`save`, `savez`, `save_pretrained`, `_save_checkpoint`, `async_save`, `dump` and their like."""
    verb = frame.f_code.co_name.removeprefix("async").lstrip("_").partition("_")[0]
    return (verb == "dump" or (verb.startswith("save") and verb != "saved")) and not _is_returning(frame)


def _is_returning(frame: FrameType) -> bool:
    """Its work is done, though it is still on the stack. False if it yields or is ended by an error."""
    from opcode import opname

    return opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _started_text_files() -> set[str]:
    """Python's buffers hide from the system whether anything has been written."""
    started = set()
    for file in gc.get_objects():
        if type(file) is io.TextIOWrapper:
            try:
                if file.writable() and file.tell():
                    started.add(os.readlink(f"/proc/self/fd/{file.fileno()}"))
            except (OSError, ValueError, RuntimeError):  # it is closed, no file, or in the middle of a write
                continue
    return started
