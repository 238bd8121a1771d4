"""Every program with a known answer, under the command. It takes long: `make test-compare` runs it."""

import shlex
import sys

import pytest

from commands import call, run
from compare.known_answers import ANSWERS, FOLDER, check


@pytest.mark.parametrize("name", ANSWERS)
def test_program_gets_its_known_answer(name, tmp_path):
    program, against = FOLDER / name, ANSWERS[name]["against"]
    if against == "reference":
        against = shlex.join([sys.executable, str(program), "--reference"])
    compared = run("--against", against, program, cwd=tmp_path, command="compare")
    check(name, compared.report)
    assert compared.status == (3 if compared.report.findings else 0)
    assert compared.stdout == call(sys.executable, program, cwd=tmp_path).stdout
