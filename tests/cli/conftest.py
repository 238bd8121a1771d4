import textwrap

import pytest

PRELUDE = """\
import os, sys, time
import torch

def fault():
    return (torch.randn(3) * 0).log().sum().item()

def healthy():
    return torch.ones(3).sum().item()

"""


@pytest.fixture
def write(tmp_path):
    """Write a program and return its name. Its prelude gives it `healthy()`, and `fault()` with an origin on line 5."""

    def write_program(source, name="program.py", prelude=PRELUDE):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(prelude + textwrap.dedent(source))
        return name

    return write_program
