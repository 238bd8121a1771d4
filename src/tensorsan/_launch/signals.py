"""Passing the launcher's signals on to the program, exactly once.

The program stays in the launcher's process group, so that the terminal and job control treat it as in a plain run.
A signal sent to the whole group (Ctrl-C, `timeout`, a scheduler) has thus reached it already, and one sent to the
launcher alone has not. Nothing in a signal says which it was, so a witness waits in the same group: if it dies of
the signal too, everyone got it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from types import FrameType
from typing import Any, Self

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_WITNESS_WAIT_SECONDS = 0.25


class SignalRelay:
    def __init__(self) -> None:
        self._received: set[int] = set()
        self.was_told_to_end = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for name in _RELAYED:
            number = signal.Signals[name]
            # An ignored signal is inherited as such, which is how `nohup` works. A handled one is not.
            if signal.getsignal(number) != signal.SIG_IGN:
                self._previous[number] = signal.signal(number, self._receive)
        self._witness = _start_witness()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._witness.communicate()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def started(self, program: subprocess.Popen[bytes]) -> subprocess.Popen[bytes]:
        """A signal that came before the program existed has reached the witness, and not the program."""
        for number in list(self._received):
            program.send_signal(number)
        return program

    def forward_to(self, program: subprocess.Popen[bytes]) -> None:
        if not self._received:
            return
        witnessed = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            witnessed = -self._witness.wait(_WITNESS_WAIT_SECONDS)
        received, self._received = self._received, set()
        if witnessed is not None:
            self._witness.communicate()
            self._witness = _start_witness()
        for number in received:
            if program.poll() is None and (number != witnessed or os.getpgid(program.pid) != os.getpgrp()):
                program.send_signal(number)

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        self._received.add(number)
        self.was_told_to_end |= number not in (signal.SIGUSR1, signal.SIGUSR2)


def _start_witness() -> subprocess.Popen[bytes]:
    """It ends by itself when its input closes, even if the launcher is killed."""
    return subprocess.Popen(
        "read line", shell=True, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
