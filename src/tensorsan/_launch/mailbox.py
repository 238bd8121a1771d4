"""The folder through which the launcher and the program's processes tell each other things.

Every Python process of the program loads this file by its path at start-up, so it imports next to nothing.
"""

from __future__ import annotations

import os

VARIABLE = "_TENSORSAN_RUN_FOLDER"
"""Only the launcher sets it, for the processes that it starts."""
JOURNAL_VARIABLE = "_TENSORSAN_JOURNAL"
"""In a run of `compare` that is not the last: the file in which each process notes what it appends to files."""

BOOTED = "booted"
"""The process loaded our sitecustomize, so it will be traced if it imports PyTorch."""
UNARMED = "unarmed"
"""The process imported PyTorch but could not be traced. The mark's text says why."""
DISMISSED = "dismissed"
"""The process was a daemonic worker, and its parent terminated it in the normal course."""
DIED = "died"
"""The process ended with an uncaught exception. The mark's text is that exception's."""
UNWATCHED = "unwatched"
"""The process computed with libraries that are not traced. The mark's text has a line for each."""
_ANSWERED = "answered"
"""The process was asked to stop. The mark's text has a letter for each answer."""
SAVING, _IDLE = "s", "i"

STOP_STATUS = 3


class Mailbox:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.parts = os.path.join(folder, "parts")
        self.settings = os.path.join(folder, "settings.json")
        self.recording = os.path.join(folder, "recording.json")
        """It is there in place of the settings if the run is recorded for `compare`."""
        self.debugger_lock = os.path.join(folder, "debugger")
        self.exit_lock = os.path.join(folder, "exit")
        """The launcher holds it until no process is saving."""
        self._news = os.path.join(folder, "news")
        self._stop = os.path.join(folder, "stop")

    def create(self) -> None:
        for name in (self.parts, BOOTED, UNARMED, DISMISSED, DIED, UNWATCHED, _ANSWERED):
            os.mkdir(os.path.join(self.folder, name))

    def mark(self, kind: str, pid: int, text: str = "") -> None:
        _append(os.path.join(self.folder, kind, str(pid)), text)

    def is_marked(self, kind: str, pid: int) -> bool:
        return os.path.exists(os.path.join(self.folder, kind, str(pid)))

    def texts(self, kind: str) -> list[str]:
        return [self._text(kind, name) for name in sorted(os.listdir(os.path.join(self.folder, kind)))]

    def _text(self, kind: str, name: str) -> str:
        with open(os.path.join(self.folder, kind, name), "rb") as mark:
            return os.fsdecode(mark.read())

    def announce_finding(self) -> None:
        _append(self._news, "!")

    def findings_announced(self) -> int:
        return os.path.getsize(self._news) if os.path.exists(self._news) else 0

    def request_stop(self) -> None:
        _append(self._stop, "")

    def stop_requested(self) -> bool:
        return os.path.exists(self._stop)

    def answer(self, *, saving: bool) -> None:
        self.mark(_ANSWERED, os.getpid(), SAVING if saving else _IDLE)

    def answers(self, pid: int) -> str:
        return self._text(_ANSWERED, str(pid)) if self.is_marked(_ANSWERED, pid) else ""

    def wait_until_all_have_saved(self) -> None:
        """A lock, since the system frees it if the launcher dies."""
        import fcntl

        try:
            with open(self.exit_lock, "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
        except OSError:  # the launcher has ended
            return


def _append(path: str, text: str) -> None:
    try:
        with open(path, "ab") as file:
            file.write(os.fsencode(text))
    except OSError:
        # The program must go on when it outlives the launcher, or runs where the folder is not. While the launcher
        # lives, a missing mark can only make it report more as unchecked.
        return
