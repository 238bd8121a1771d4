"""Running `tensorsan` and Python as a user does, in real processes."""

import os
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


def run(*arguments, cwd, **options):
    """`tensorsan run`, with its report."""
    done = call(*TENSORSAN, "run", "--json", "report.json", *arguments, cwd=cwd, **options)
    assert (cwd / "report.json").exists(), done.stderr
    return Run(done.returncode, done.stdout, done.stderr, Report.load(cwd / "report.json"))
