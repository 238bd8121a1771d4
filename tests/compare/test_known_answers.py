import runpy
import sys

import pytest

import tensorsan as ts
from compare.known_answers import ANSWERS, FOLDER, check


def is_quick(name):
    source = (FOLDER / name).read_text()
    trains = ".backward(" in source or "autograd.grad(" in source
    is_long = name == "clean/long_descent.py" or (trains and ANSWERS[name]["against"].startswith("float"))
    return ANSWERS[name]["against"] != "eager" and not is_long


@pytest.mark.parametrize("name", list(filter(is_quick, ANSWERS)))
def test_program_gets_its_known_answer(name, monkeypatch):
    def program(*options):
        def main():
            monkeypatch.setattr(sys, "argv", [name, *options])
            runpy.run_path(str(FOLDER / name))

        return main

    against = ANSWERS[name]["against"]
    check(name, ts.compare(program(), against=program("--reference") if against == "reference" else against))
