"""The program's processes, as the launcher sees them from outside."""

import contextlib
import re
import shlex
import time
from pathlib import Path

import psutil

from tensorsan._launch.mailbox import BOOTED, Mailbox

_PYTORCH_LIBRARY = b"libtorch_python"
# Inductor starts these with a PYTHONPATH of its own. They build and time kernels, and run no op of the program's.
_INDUCTOR_WORKER = re.compile(
    r"torch/_inductor/(compile_worker/__main__|__autotune_main__)\.py|\nfrom ctypes import cdll\ncdll\.LoadLibrary\("
)
_LEAST_PAUSE_SECONDS = 0.15
_PAUSE_PER_SECOND_OF_WORK = 20


class ProcessTree:
    def __init__(self, root: int, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._root = psutil.Process(root)
        self._members = {self._root}
        self._suspects: set[psutil.Process] = set()
        self._next_look = 0.0
        self.untraced: dict[int, str] = {}
        """The command of each process that loaded PyTorch but not our sitecustomize, by its id."""

    def look(self) -> None:
        """Take note of new processes, as often as is cheap: it reads the machine's whole process table."""
        started = time.monotonic()
        if started < self._next_look:
            return
        suspects = {member for member in self.refresh() if self._has_pytorch_unbooted(member)}
        # A child has its parent's libraries between fork and exec, so one sighting proves nothing.
        for member in suspects & self._suspects:
            with contextlib.suppress(psutil.Error):
                command = shlex.join(member.cmdline())
                # A process that is ending has no command line any more.
                if command and not _INDUCTOR_WORKER.search(command):
                    self.untraced[member.pid] = command
        self._suspects = suspects
        pause = _PAUSE_PER_SECOND_OF_WORK * (time.monotonic() - started)
        self._next_look = started + max(pause, _LEAST_PAUSE_SECONDS)

    def adopt(self, pid: int) -> None:
        """Add a process of the program that may have been orphaned before it was seen."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            # The id may have gone to a stranger since.
            if self._mailbox.folder in process.environ().values():
                self._members.add(process)

    def living(self) -> set[int]:
        return {member.pid for member in self._members if _is_alive(member)}

    def send(self, number: int) -> None:
        for member in self.refresh():
            with contextlib.suppress(psutil.Error):
                member.send_signal(number)

    def refresh(self) -> set[psutil.Process]:
        # Members are remembered, since an orphan is no longer anyone's child here.
        with contextlib.suppress(psutil.Error):
            self._members.update(self._root.children(recursive=True))
        self._members = {member for member in self._members if _is_alive(member)}
        return self._members

    def _has_pytorch_unbooted(self, member: psutil.Process) -> bool:
        if member.pid in self.untraced or self._mailbox.is_marked(BOOTED, member.pid):
            return False
        try:
            # Not psutil's `memory_maps`: it has the kernel count every page, and stalls the process meanwhile.
            return _PYTORCH_LIBRARY in Path(f"/proc/{member.pid}/maps").read_bytes()
        except OSError:
            return False


def is_running(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return _is_alive(psutil.Process(pid))
    return False


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
