"""Ends all of a program's processes after a finding, and none of them in the middle of a save.

Each process is asked once a second, answers whether it is saving, and waits as soon as it is not. They leave together,
since one that left early would have torchrun or its parent terminate another that is still saving.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Callable

from tensorsan import _saves
from tensorsan._launch.mailbox import BOOTED, SAVING, Mailbox
from tensorsan._launch.process_tree import ProcessTree
from tensorsan._log import log

_ASK_EVERY_SECONDS = 1
"""Also the time that other ranks have to reach their own symptom, which may lead to the real origin."""
_ANSWER_SECONDS = 0.3
_TELL_AFTER_SECONDS = 3
_TERMINATE_AFTER_SECONDS = 10
_KILL_AFTER_SECONDS = 15


def stop_program(
    processes: ProcessTree, mailbox: Mailbox, release: Callable[[], None], tick: Callable[[], None]
) -> None:
    """Returns when every process has ended or been killed. `release` lets the waiting ones leave."""
    saves = _Saves(mailbox)
    started = last_ask = idle_since = time.monotonic()
    told = terminated = False
    processes.refresh()
    while living := processes.living():
        now = time.monotonic()
        if now > last_ask + _ASK_EVERY_SECONDS:
            last_ask = now
            processes.send(signal.SIGURG)
        savers = [pid for pid in living if saves.is_saving(pid)]
        if savers and now < started + _saves.LONGEST_SAVE_SECONDS:
            idle_since = now
            if not told and now > started + _TELL_AFTER_SECONDS:
                told = True
                log.warning("tensorsan: stopping at a finding, once process %d has finished its save", savers[0])
        elif now > started + _ASK_EVERY_SECONDS + _ANSWER_SECONDS or all(map(mailbox.answers, living)):
            release()
        if now > idle_since + _KILL_AFTER_SECONDS:
            processes.send(signal.SIGKILL)
            return
        if now > idle_since + _TERMINATE_AFTER_SECONDS and not terminated:
            terminated = True
            processes.send(signal.SIGTERM)
        tick()


class _Saves:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._heard: dict[int, tuple[str, float]] = {}
        """Each process's answers so far, and when the last came."""

    def is_saving(self, pid: int) -> bool:
        now, answers = time.monotonic(), self._mailbox.answers(pid)
        if pid not in self._heard or self._heard[pid][0] != answers:
            self._heard[pid] = answers, now
        silence = now - self._heard[pid][1]
        if answers.endswith(SAVING) and silence < _saves.STALLED_SECONDS:
            return True
        if answers and silence < 2 * _ASK_EVERY_SECONDS:
            return False
        # It is inside a call into C, or is no Python at all, so only its files can tell. `tee` must not delay the stop.
        within = _saves.QUIET_SECONDS if self._mailbox.is_marked(BOOTED, pid) else 2 * _ASK_EVERY_SECONDS
        return bool(_saves.written_files(pid, within))
