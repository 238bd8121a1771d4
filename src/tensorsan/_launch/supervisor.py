"""Starting the program, and seeing it to its end."""

from __future__ import annotations

import ctypes
import fcntl
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tensorsan._launch.command import LaunchError
from tensorsan._launch.crash_errors import gpu_errors, with_one_gap
from tensorsan._launch.mailbox import DISMISSED, JOURNAL_VARIABLE, UNARMED, UNWATCHED, VARIABLE, Mailbox
from tensorsan._launch.merge import Evidence
from tensorsan._launch.process_report import Settings, read_parts, write_settings
from tensorsan._launch.process_tree import ProcessTree
from tensorsan._launch.signals import SignalRelay
from tensorsan._launch.stopping import stop_program
from tensorsan._log import log

_BOOT_FOLDER = Path(__file__).with_name("boot")
_TICK_SECONDS = 0.05
STRAGGLER_SECONDS = 3
"""How long a helper process, such as a fork server, may take to notice that the program has ended."""
_PR_SET_PDEATHSIG = 1


def supervise(
    command: Sequence[str],
    settings: Settings,
    on_news: Callable[[Evidence], None],
    on_end: Callable[[Evidence], int],
    **streams: Any,
) -> int:
    """Run the program, and return what `on_end` does.

    `on_news` is called when it has started and after each finding. Both calls are safe from a late Ctrl-C.
    """
    with SignalRelay() as relay, tempfile.TemporaryDirectory(prefix="tensorsan-", ignore_cleanup_errors=True) as folder:
        mailbox = Mailbox(os.path.abspath(folder))
        mailbox.create()
        write_settings(mailbox, settings)
        with open(mailbox.exit_lock, "wb") as exit_lock:
            fcntl.flock(exit_lock, fcntl.LOCK_EX)
            run = _Run(relay.started(start(command, mailbox, **streams)), mailbox, relay, settings)
            run.follow(on_news, release=exit_lock.close)
        return on_end(run.evidence())


def start(
    command: Sequence[str], mailbox: Mailbox, journal: str = "", variables: dict[str, str] | None = None, **streams: Any
) -> subprocess.Popen[bytes]:
    search_path = os.pathsep.join(filter(None, [str(_BOOT_FOLDER), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **(variables or {}), "PYTHONPATH": search_path, VARIABLE: mailbox.folder}
    if journal:
        environment[JOURNAL_VARIABLE] = journal
    log.debug("starting %s", shlex.join(command))
    try:
        # Descriptors stay open for the sake of `3< data` and `<(...)`.
        return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_die_with_launcher, **streams)
    except OSError as error:
        raise LaunchError(f"cannot run {command[0]}: {error.strerror}") from error


def _die_with_launcher() -> None:
    """SIGKILL cannot be passed on, and must not leave the program behind with its GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


class _Run:
    def __init__(
        self, program: subprocess.Popen[bytes], mailbox: Mailbox, relay: SignalRelay, settings: Settings
    ) -> None:
        self._program = program
        self._mailbox = mailbox
        self._relay = relay
        self._settings = settings
        self._processes = ProcessTree(program.pid, mailbox)

    def follow(self, on_news: Callable[[Evidence], None], release: Callable[[], None]) -> None:
        told = None
        while self._program.poll() is None:
            stopping = self._mailbox.stop_requested()
            if told != (announced := self._mailbox.findings_announced()):
                told = announced
                on_news(self.evidence())
            if stopping:
                break
            self._tick()
        deadline = time.monotonic() + STRAGGLER_SECONDS
        while not self._mailbox.stop_requested() and self._unfinished() and time.monotonic() < deadline:
            self._tick()
        if self._mailbox.stop_requested():
            self._unfinished()
            stop_program(self._processes, self._mailbox, release, self._tick)
            self._program.wait()

    def evidence(self) -> Evidence:
        if not os.path.isdir(self._mailbox.parts):
            raise LaunchError(f"{self._mailbox.folder} was removed during the run, and the report with it; set TMPDIR")
        parts = read_parts(self._mailbox)
        code = self._program.returncode
        killer = -code if code is not None and code < 0 else None
        statuses = gpu_errors(self._mailbox, parts) if code and not self._mailbox.stop_requested() else ()
        return Evidence(
            parts=list(map(with_one_gap, parts)) if statuses else parts,
            status=128 + killer if killer else code,
            signal=signal_name(killer) if killer else None,
            root=self._program.pid,
            from_step=self._settings.trace.from_step,
            stopped=self._mailbox.stop_requested(),
            dismissed={part.pid for part in parts if self._mailbox.is_marked(DISMISSED, part.pid)},
            living=self._processes.living(),
            unarmed=self._mailbox.texts(UNARMED),
            untraced=self._processes.untraced,
            unwatched=[line for text in self._mailbox.texts(UNWATCHED) for line in text.splitlines()],
            statuses=statuses,
        )

    def _tick(self) -> None:
        time.sleep(_TICK_SECONDS)
        self._relay.forward_to(self._program)
        self._processes.look()

    def _unfinished(self) -> set[int]:
        pids = {part.pid for part in read_parts(self._mailbox) if not part.finished}
        for pid in pids:
            self._processes.adopt(pid)
        return pids & self._processes.living()
