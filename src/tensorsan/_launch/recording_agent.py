"""Inside one process of a program under `compare`: records it, and leaves the tape for the launcher."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from tensorsan._api.exit_handlers import call_before_exit
from tensorsan._imports import when_imported
from tensorsan._launch.mailbox import Mailbox
from tensorsan._patching import wrap
from tensorsan._report.codec import decode
from tensorsan._trace.results import Recording
from tensorsan._tracers.results import RunRecorder

TAPE = ".tape"
OWED = ".owed"
"""The suffix of a file that is there from the start of a recording until its tape is. It has the program's name."""
_MOST_SIGNALS = 8
_SIGNAL_SECONDS = 0.25


class RecordingAgent:
    def __init__(self, folder: str) -> None:
        self._mailbox = Mailbox(folder)
        self._recording = decode(Recording, json.loads(Path(self._mailbox.recording).read_bytes()), "recording")
        self._recorder: RunRecorder | None = None
        self._pid, self._owed = 0, Path()
        self._is_finishing = False

    def start(self) -> None:
        # A pool ends its workers with this signal, and they have yet to save.
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminate)
        self._begin()
        atexit.register(self._finish)
        call_before_exit(self._finish)
        wrap(os, "execv", self._handing_over)
        wrap(os, "execve", self._handing_over)
        os.register_at_fork(after_in_child=self._after_fork)
        wrap(BaseProcess, "terminate", _insisting)
        when_imported("torch", self._watch_data_workers)

    def _begin(self) -> None:
        recorder = RunRecorder(self._recording)
        recorder.start()
        self._is_finishing, self._recorder = False, recorder
        self._owe_tape()

    def _owe_tape(self) -> None:
        self._pid, self._owed = os.getpid(), Path(self._mailbox.parts, f"{time.time_ns()}-{os.getpid()}{OWED}")
        # A process that outlives the launcher finds no folder.
        with contextlib.suppress(FileNotFoundError):
            self._owed.write_bytes(os.fsencode(os.path.basename(sys.argv[0]) if sys.argv else ""))

    def _after_fork(self) -> None:
        # `subprocess` runs fork handlers for the sake of `preexec_fn`, in a child that goes on to exec from C.
        forker = sys._getframe().f_back
        if self._recorder and (forker is None or forker.f_globals.get("__name__") != "subprocess"):
            self._recorder.forked()
            self._owe_tape()

    def _watch_data_workers(self, _torch: object) -> None:
        from tensorsan._frontends.torch import private

        def owing_nothing(begin: Callable[[], None]) -> Callable[[], None]:
            def begin_worker() -> None:
                """It sends its tape along with its batches, and from here on a signal ends it at once."""
                self._pid = 0
                self._owed.unlink(missing_ok=True)
                begin()

            return begin_worker

        module, name = private.WORKER_BEGINS
        wrap(sys.modules[module], name, owing_nothing)

    def _handing_over(self, execute: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(execute)
        def finish_and_execute(*args: Any, **kwargs: Any) -> None:
            was_recording = self._finish()
            try:
                execute(*args, **kwargs)
            finally:
                if was_recording:
                    self._begin()

        # Pickle finds a function by its module and name, and `posix` still has the original.
        finish_and_execute.__module__ = "os"
        return finish_and_execute

    def _terminate(self, number: int, _frame: object) -> None:
        if self._is_finishing:
            # A pool sends the signal to workers that are leaving anyway.
            return
        try:
            self._finish()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _finish(self) -> bool:
        """Returns whether there was a recording to finish."""
        if (recorder := self._recorder) is None or self._pid != os.getpid():
            return False
        self._is_finishing, self._recorder = True, None
        tape = recorder.stop()
        if tape.rank is None and os.environ.get("RANK", "").isdecimal():
            tape.rank = int(os.environ["RANK"])
        with contextlib.suppress(FileNotFoundError):
            if tape.results or tape.outputs or tape.gaps or tape.failure:
                with open(partial := self._owed.with_suffix(".partial"), "wb") as file:
                    pickle.dump(tape, file, pickle.HIGHEST_PROTOCOL)
                partial.rename(self._owed.with_suffix(TAPE))
            self._owed.unlink()
        return True


def _insisting(terminate: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
    """Python misses a signal that comes just before it waits for a lock, and a pool would wait for that worker."""

    @functools.wraps(terminate)
    def terminate_surely(process: BaseProcess) -> None:
        terminate(process)
        for _ in range(_MOST_SIGNALS if process.daemon else 0):
            if connection.wait([process.sentinel], _SIGNAL_SECONDS):
                return
            terminate(process)

    return terminate_surely
