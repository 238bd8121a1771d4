"""Each job that needs an extra: without it, one line names it; with it and no other, the job is done."""

import re
from typing import NamedTuple

import pytest

from install.environments import PYPROJECT
from tensorsan._imports import EXTRAS

CALL = """
import contextlib, importlib, sys, numpy as np, tensorsan as ts

library = np
for name in ("torch", "jax.numpy"):
    with contextlib.suppress(ImportError):
        library = importlib.import_module(name)

def divide():
    return library.zeros(2) / library.zeros(2)

try:
    {}
except ts.NumericsError as error:
    print(error)
except ts.TensorsanError as error:
    print(error)
    sys.exit(2)
"""


class Job(NamedTuple):
    command: tuple[str, ...]
    status: int
    text: str
    """What it shows once the extra is there."""
    status_without: int = 2


def command(words, *expected):
    return Job(("tensorsan", *words.split()), *expected)


def api(statement, *expected):
    return Job(("python", "-c", CALL.format(statement)), 0, *expected)


LOCATE = api("print(ts.locate(divide))", "born")
GUARD = api("ts.guard()(divide)()", "born")
JOBS = {
    "cuda": [command("doctor", 0, "CUDA kernel", 0)],
    "hdf5": [command("scan w.h5", 3, "[1, 0]"), api("print(ts.scan('w.h5'))", "[1, 0]", 0)],
    "html": [
        command("scan w.npz --html /dev/stdout", 3, "</html>"),
        api("print(ts.scan('w.npz')._repr_html_())", "<iframe", 0),
    ],
    "hub": [command("scan hf://google-t5/t5-small/model.safetensors", 0, "Healthy")],
    "jax": [LOCATE, GUARD],
    "onnx": [
        command("run model.onnx --inputs zero.npz", 3, "Log"),
        command("headroom model.onnx --inputs large.npz --write mixed.onnx", 3, "written"),
        api("print(ts.locate('model.onnx', kwargs=np.load('zero.npz')))", "Log"),
        api("print(ts.headroom('model.onnx', [np.load('large.npz')]))", "keep"),
    ],
    "orbax": [command("scan orbax", 3, "[1, 0]")],
    "torch": [
        command("run train.py", 3, "[masked_row]", 1),
        LOCATE,
        GUARD,
        api("with ts.trace(): divide().sum().item()", "born"),
    ],
    "zstd": [command("scan compressed", 3, "[1, 0]")],
}


def test_the_install_commands_name_the_packages_of_the_extras():
    declared = PYPROJECT["project"]["optional-dependencies"]
    assert {extra: " ".join(re.sub(">=.*", "", each) for each in declared[extra]) for extra in declared} == EXTRAS
    assert JOBS.keys() == EXTRAS.keys()


@pytest.mark.parametrize("extra", JOBS)
def test_without_the_extra_one_line_names_it(bare, files, extra):
    for job in JOBS[extra]:
        done = bare.call(*job.command, cwd=files)
        shown = done.stdout + done.stderr
        assert done.returncode == job.status_without, shown
        assert " ".join(shown.split()).count(f"needs the {extra} extra: pip install {EXTRAS[extra]}") == 1, shown
        # The traceback of a program that cannot import torch is its own.
        assert not re.search(r'File ".*/tensorsan/', shown), shown


@pytest.mark.parametrize("extra", JOBS)
def test_the_extra_alone_is_enough(with_extra, files, extra):
    for job in JOBS[extra]:
        done = with_extra.call(*job.command, cwd=files)
        shown = done.stdout + done.stderr
        assert done.returncode == job.status and job.text in shown, shown
        assert f"needs the {extra} extra" not in shown and "Traceback" not in shown, shown
