"""A closed or full stdout or stderr kills no program, gives no traceback and loses no file."""

import os
import subprocess
import sys

import numpy as np
import pytest

from commands import PATIENCE, TENSORSAN, environment
from samples import REPORT
from tensorsan._report import Report

each_fault = pytest.mark.parametrize("fault", ["closed", "closed pipe", "full"])


def call_with(fault, number, *command, cwd):
    """The status, and what went to the other one of the two streams."""

    def break_stream():
        if fault == "closed":
            os.close(number)
        elif fault == "full":
            os.dup2(os.open("/dev/full", os.O_WRONLY), number)
        else:
            reader, writer = os.pipe()
            os.close(reader)
            os.dup2(writer, number)

    options = {"capture_output": True, "text": True, "timeout": PATIENCE, "env": environment(), "cwd": cwd}
    done = subprocess.run(command, preexec_fn=break_stream, **options)
    return done.returncode, done.stdout + done.stderr


@each_fault
def test_stdout_of_the_commands(tmp_path, fault):
    np.save(tmp_path / "good.npy", np.ones(2))
    REPORT.save(tmp_path / "bad.json")
    lost = "tensorsan: cannot write to standard output: No space left on device\n" if fault == "full" else ""
    for words, status in {"scan good.npy --json r.json": 0, "show bad.json --html r.html": 3}.items():
        wanted = (status or (2 if lost else 0), lost)
        assert call_with(fault, 1, *TENSORSAN, *words.split(), cwd=tmp_path) == wanted
    assert Report.load(tmp_path / "r.json").verdict == "clean" and (tmp_path / "r.html").stat().st_size


def test_what_the_parser_prints(tmp_path):
    assert call_with("full", 2, *TENSORSAN, "show", "--bogus", cwd=tmp_path) == (2, "")
    assert call_with("closed pipe", 1, *TENSORSAN, "show", "--help", cwd=tmp_path) == (0, "")


def test_watched_program_runs_to_its_end(tmp_path, write):
    # It waits until the launcher has saved the finding, which is when the launcher prints.
    program = write("""
    fault()
    while not (os.path.exists("r.json") and "aten.log" in open("r.json").read()):
        time.sleep(0.05)
    time.sleep(0.3)
    print("ended")
    """)
    command = *TENSORSAN, "run", "--keep-going", "--json", "r.json", program
    assert call_with("full", 2, *command, cwd=tmp_path) == (3, "ended\n")
    assert Report.load(tmp_path / "r.json").program_status == 0


def test_watched_program_finds_its_stream_closed_as_in_a_plain_run(tmp_path):
    command = *TENSORSAN, "run", sys.executable, "-c", "import sys; print(sys.stderr); sys.exit(7)"
    assert call_with("closed", 2, *command, cwd=tmp_path) == (7, "None\n")


@each_fault
def test_what_the_library_says_inside_a_program(tmp_path, fault):
    program = """
import logging, signal, sys
from tensorsan._log import log
from tensorsan._streams import print_to_stderr
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
print_to_stderr("printed")
log.warning("with no handler")
logging.basicConfig()
log.warning("with the program's handler")
print("ended")
"""
    assert call_with(fault, 2, sys.executable, "-c", program, cwd=tmp_path) == (0, "ended\n")
