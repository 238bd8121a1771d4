"""Tells whether a program is in the middle of a save, and puts off a stop until the save is done.

A save is a running function of a library, such as `torch.save` or `pickle.dump`, or a file that is open and being
written. `tensorsan run` loads this file by its path into every Python process, so it imports next to nothing.
"""

from __future__ import annotations

import _thread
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
STALLED_SECONDS = 60
"""A save that has waited this long for another rank, or for work from a queue, is waiting for one that has stopped."""
LONGEST_SAVE_SECONDS = 1800
"""What still looks like a save after this long is a recording or a loop, which would never end."""

_LIBRARY_FOLDERS = tuple(os.path.join(os.path.dirname(path), "") for path in (os.__file__, __file__))
# Pickle is written in C, and shows on the stack only by what it calls.
_PICKLE_HOOKS = "__reduce__", "__reduce_ex__", "__getstate__", "persistent_id", "reducer_override"
_MODEL_CALLS = "_call_impl", "forward", "backward"
_CLEAN_UP_CALLS = "__exit__", "close", "release"
_PATH_ARGUMENTS = "f", "file", "filename", "filepath", "path"
_WAITING_MODULES = "distributed_c10d.py", "queue.py", "queues.py"
# These files are written for as long as a program runs, and stay readable whenever it stops.
_LOG_ENDINGS = ".log", ".out", ".err", ".wandb"
_DATABASE_ENDINGS = ".db", ".sqlite", ".sqlite3", ".mdb", "-wal", "-shm", "-journal"
_TEXT_ENDINGS = ".txt", ".csv", ".tsv", ".jsonl"


class SaveWatch:
    """Follows the saves of this process from the moment that it is to stop."""

    def __init__(self) -> None:
        self._began = self._last_saving = time.monotonic()
        self._logs: set[str] | None = None
        self._frames: set[FrameType] = set()
        self._stop: Callable[[], object] | None = None
        self._waiting_since: dict[FrameType, float] = {}

    def in_process(self) -> bool:
        return self._is_writing() or bool(self._saving_threads())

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
        self._frames = set(stack_of(frame))
        self.stop_at_next_op(stop)

    def stop_at_next_op(self, stop: Callable[[], object]) -> None:
        """Call `stop` when this thread next calls a model or an op, outside a save."""
        self._stop = stop
        # Only a profile function sees the end of a call into C, such as `pickle.dump`.
        sys.setprofile(self._on_event)

    def wait_for_daemons(self) -> None:
        """Python waits for other threads and processes at exit, but ends daemonic ones in the middle of their saves."""
        import multiprocessing
        import threading

        threads = {thread.ident for thread in threading.enumerate() if thread.daemon} - {threading.get_ident()}
        children = [child.pid for child in multiprocessing.active_children() if child.daemon and child.pid]

        def files_of_children() -> set[str]:
            return {path for pid in children for path in written_files(pid) if not path.endswith(_TEXT_ENDINGS)}

        # A fork has its parent's files open too.
        files = files_of_children().difference(written_files(os.getpid()))
        self.wait_while(lambda: threads & self._saving_threads() or files & files_of_children())

    def wait_while(self, saving: Callable[[], object]) -> None:
        while time.monotonic() - self._began < LONGEST_SAVE_SECONDS and saving():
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
            if frame.f_back is None:
                # The program or the thread has ended by itself.
                self.cancel()
                return
            if not _is_returning(frame):
                return
        # The error of a save that failed must not be replaced.
        if event != "c_exception" and sys.exc_info()[0] is None and not self.in_thread(frame) and (stop := self._stop):
            self.cancel()
            stop()

    def files(self) -> list[str]:
        """Those that this thread may be writing, newest first. Text stays readable when cut short, and is left out."""
        if not (files := written_files(os.getpid())):
            return []
        if self._logs is None:
            self._logs = _started_text_files()
        others = [frame for thread, frame in current_frames().items() if thread != _thread.get_ident()]
        theirs = {os.path.realpath(path) for frame in others for path in named_paths(frame)}
        return [path for path in files if path not in self._logs and path not in theirs]

    def _saving_threads(self) -> set[int]:
        now = time.monotonic()
        saving = {thread: frame for thread, frame in current_frames().items() if is_in_library_save(frame)}
        # Each new wait has a frame of its own.
        self._waiting_since = {
            frame: self._waiting_since.get(frame, now)
            for frame in saving.values()
            if any(os.path.basename(each.f_code.co_filename) in _WAITING_MODULES for each in stack_of(frame)[:2])
        }
        stalled = {frame for frame, since in self._waiting_since.items() if now - since >= STALLED_SECONDS}
        return {thread for thread, frame in saving.items() if frame not in stalled}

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
        if _may_be_a_save(path, flags) and not _is_an_output_stream(path, pid):
            changed[path] = status.st_mtime_ns
    return sorted(changed, key=changed.__getitem__, reverse=True)


def _may_be_a_save(path: str, flags: int) -> bool:
    # Appending destroys nothing. The kernel's own files always look new.
    if not flags & os.O_ACCMODE or flags & os.O_APPEND or path.startswith(("/proc/", "/sys/")):
        return False
    is_log = path.endswith(_LOG_ENDINGS) or ".tfevents." in os.path.basename(path)
    # A copy of a database is opened only to be written.
    return not is_log and not (flags & os.O_RDWR and path.endswith(_DATABASE_ENDINGS))


def _is_an_output_stream(path: str, pid: int) -> bool:
    """A program that captures its own output, as pytest does, keeps a copy of the stream that it was started with."""
    while pid > 1:
        try:
            if any(os.readlink(f"/proc/{pid}/fd/{stream}") == path for stream in (1, 2)):
                return True
            with open(f"/proc/{pid}/stat", "rb") as status:
                pid = int(status.read().rpartition(b")")[2].split()[1])
        except OSError:  # it has ended, or is another user's
            break
    return False


def named_paths(frame: FrameType | None) -> list[str]:
    """The paths that the running saves were given, innermost first. An inner one may be a temporary name."""
    saves = [each.f_locals for each in stack_of(frame) if _is_library_save(each)]
    given = [names.get(name) for names in saves for name in _PATH_ARGUMENTS]
    given += [each for names in saves if type(names.get("args")) is tuple for each in names["args"]]
    paths = [getattr(each, "name", None) if isinstance(each, io.IOBase) else each for each in given]
    texts = [os.fsdecode(path) for path in paths if isinstance(path, str | os.PathLike)]
    return [os.path.abspath(text) for text in texts if "\0" not in text]


def is_in_library_save(frame: FrameType | None) -> bool:
    return any(_is_library_save(each) or each.f_code.co_name in _PICKLE_HOOKS for each in stack_of(frame))


def current_frames() -> dict[int, FrameType]:
    """Python 3.11 may collect garbage while it locks its list of threads, and hangs if it frees a `threading.local`."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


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
