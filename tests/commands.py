"""Running `tensorsan` and Python as a user does, in real processes."""

import os
import pty
import select
import signal
import subprocess
import sys
from dataclasses import dataclass

from tensorsan._report import Report

TENSORSAN = [sys.executable, "-m", "tensorsan"]
PATIENCE = 600
"""Seconds after which a process is taken to hang."""


def environment(**extra):
    unwanted = ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS", "PYTHONUNBUFFERED")
    inherited = {name: value for name, value in os.environ.items() if name not in unwanted}
    return {**inherited, "OMP_NUM_THREADS": "1", **extra}


def call(*command, cwd, stdin="", **variables):
    words = [str(word) for word in command]
    env = environment(**variables)
    return subprocess.run(words, cwd=cwd, env=env, input=stdin, capture_output=True, text=True, timeout=PATIENCE)


@dataclass(frozen=True)
class Run:
    status: int
    stdout: str
    stderr: str
    report: Report

    def __repr__(self):
        return f"<status {self.status}\n{self.stderr}>"


def run(*arguments, cwd, command="run", **options):
    """`tensorsan run` or `compare`, with its report."""
    done = call(*TENSORSAN, command, "--json", "report.json", *arguments, cwd=cwd, **options)
    assert (cwd / "report.json").exists(), done.stderr
    return Run(done.returncode, done.stdout, done.stderr, Report.load(cwd / "report.json"))


class Terminal:
    """A command on a pseudo-terminal of its own, where Ctrl-C works as on a real one."""

    def __init__(self, *command, cwd, **variables):
        self._keyboard, screen = pty.openpty()
        self._shown = b""
        self.process = subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env=environment(TERM="xterm", **variables),
            # A test run that was started in the background ignores SIGINT, and would pass that on.
            preexec_fn=lambda: (os.login_tty(screen), signal.signal(signal.SIGINT, signal.SIG_DFL)),
        )
        os.close(screen)

    def __enter__(self):
        return self

    def __exit__(self, *_exception):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def read(self, until=None):
        """Return all that was shown, once it includes `until` or else once the command has ended."""
        while until is None or until.encode() not in self._shown:
            assert select.select([self._keyboard], [], [], PATIENCE)[0], self._shown
            try:
                more = os.read(self._keyboard, 4096)
            except OSError:  # how Linux says that the other side has closed
                more = b""
            if not more:
                assert until is None, self._shown
                break
            self._shown += more
        return self._shown.decode().replace("\r\n", "\n")
