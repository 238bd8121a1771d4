"""Signals reach the program once, whoever they were sent to."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from commands import PATIENCE, TENSORSAN, Terminal, environment
from tensorsan._report import Report

# The last signal is relayed after the others, so any second copy of them has arrived by then.
LISTENER = """
import os, signal, sys, time
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda number, _: os.write(1, f"got {number}\\n".encode()))
signal.signal(signal.SIGUSR1, lambda *_: (time.sleep(0.5), sys.exit(7)))
os.write(1, b"ready\\n")
while True:
    time.sleep(1)
"""


@pytest.fixture(autouse=True)
def no_signal_is_ignored():
    """Under `nohup make test &` the launcher would inherit these as ignored. A handler is not inherited."""
    ignored = [number for number in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)
    yield
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def launched(*arguments, cwd, prefix=()):
    """The launcher, in a process group of its own, once the program has printed its first line."""
    command = [*prefix, *TENSORSAN, "run", "--json", "report.json", *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    env = environment(TMPDIR=str(cwd))
    with subprocess.Popen(command, cwd=cwd, env=env, text=True, start_new_session=True, **pipes) as launcher:
        try:
            assert launcher.stdout.readline() == "ready\n"
            yield launcher
        finally:
            launcher.kill()


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the launcher", "to its group"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_signal_arrives_once(tmp_path, write, send, number):
    with launched(write(LISTENER, prelude=""), cwd=tmp_path) as launcher:
        send(launcher.pid, number)
        assert launcher.stdout.readline() == f"got {number}\n"
        launcher.send_signal(signal.SIGUSR1)
        assert (launcher.stdout.read(), launcher.wait(PATIENCE)) == ("", 7)


def test_ctrl_c_on_a_terminal_arrives_once(tmp_path, write):
    with Terminal(*TENSORSAN, "run", write(LISTENER, prelude=""), cwd=tmp_path) as terminal:
        terminal.read(until="ready")
        terminal.type("\x03")
        terminal.read(until="got 2")
        terminal.process.send_signal(signal.SIGUSR1)
        assert terminal.read().count("got 2") == 1
        assert terminal.process.wait() == 7


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_death_by_a_signal_gives_the_shells_status(tmp_path, write, number):
    with launched(write("healthy(); print('ready', flush=True); time.sleep(600)"), cwd=tmp_path) as launcher:
        launcher.send_signal(number)
        assert launcher.wait(PATIENCE) == 128 + number
        assert f"the program was killed by {number.name}" in launcher.stderr.read()
    assert Report.load(tmp_path / "report.json").verdict == "incomplete"


def test_nohup_reaches_the_program(tmp_path, write):
    program = write("import signal; print('ready'); print(signal.getsignal(signal.SIGHUP).name)", prelude="")
    with launched(program, cwd=tmp_path, prefix=["nohup"]) as launcher:
        assert launcher.stdout.read() == "SIG_IGN\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
def test_killed_launcher_leaves_the_findings_and_no_program(tmp_path, write):
    Report().save(tmp_path / "report.json")
    program = write("print('ready', flush=True); fault(); time.sleep(600); print('survived')")
    with launched("--keep-going", program, cwd=tmp_path) as launcher:
        assert launcher.stderr.readline().endswith("program.py:5; going on\n")
        launcher.kill()
        assert launcher.stdout.read() == ""
    report = Report.load(tmp_path / "report.json")
    assert (len(report.findings), report.program_status, len(report.unchecked)) == (1, None, 1)
