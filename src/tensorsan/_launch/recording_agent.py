"""Inside one process of a program under `compare`: records it, and leaves the tape for the launcher."""

from __future__ import annotations

import atexit
import json
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

from tensorsan._api.exit_handlers import call_before_exit
from tensorsan._launch.mailbox import Mailbox
from tensorsan._report.codec import decode
from tensorsan._trace.results import Recording
from tensorsan._tracers.results import RunRecorder


class RecordingAgent:
    def __init__(self, folder: str) -> None:
        self._mailbox = Mailbox(folder)
        self._recording = decode(Recording, json.loads(Path(self._mailbox.recording).read_bytes()), "recording")
        self._recorder: RunRecorder | None = None
        self._path = Path()

    def start(self) -> None:
        self._begin()
        atexit.register(self._finish)
        call_before_exit(self._finish)
        # A pool ends its workers with this signal, and they have yet to save.
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminate)
        os.register_at_fork(after_in_child=self._after_fork)

    def _begin(self) -> None:
        self._pid, self._path = os.getpid(), Path(self._mailbox.parts, f"{time.time_ns()}-{os.getpid()}.tape")
        self._recorder = RunRecorder(self._recording)
        self._recorder.start()

    def _after_fork(self) -> None:
        if self._recorder:
            self._recorder.forked()
            self._pid, self._path = os.getpid(), Path(self._mailbox.parts, f"{time.time_ns()}-{os.getpid()}.tape")

    def _terminate(self, number: int, _frame: object) -> None:
        try:
            self._finish()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _finish(self) -> None:
        if (recorder := self._recorder) is None or self._pid != os.getpid() or _is_data_worker():
            return
        # A pool sends the signal to workers that are leaving anyway.
        if (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGTERM) == self._terminate
        ):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._recorder = None
        tape = recorder.stop()
        if tape.rank is None and os.environ.get("RANK", "").isdecimal():
            tape.rank = int(os.environ["RANK"])
        if tape.results or tape.outputs or tape.gaps or tape.failure:
            with open(partial := self._path.with_suffix(".partial"), "wb") as file:
                pickle.dump(tape, file, pickle.HIGHEST_PROTOCOL)
            partial.rename(self._path)


def _is_data_worker() -> bool:
    """Its batches go on the tape of the process that reads them, as inputs."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None
