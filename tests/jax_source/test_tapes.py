"""A saved tape of a JAX call gives the same report again, with no frontend."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tensorsan as ts
from jax_source.programs import FAULTS, table
from tensorsan._tracers.replay import replay


@pytest.fixture
def tapes(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSAN_TAPES", str(tmp_path / "tapes"))
    return tmp_path / "tapes"


def jax_tape(tapes):
    """If PyTorch is loaded, it watches the call too, and has a tape of its own."""
    (tape,) = (each for each in tapes.iterdir() if json.loads(each.read_text().partition("\n")[0])["frontend"] == "jax")
    return tape


def replayed(tapes):
    reports = replay(jax_tape(tapes))
    assert reports.replayed == reports.saved
    (report,) = reports.replayed
    return report


@pytest.mark.parametrize("name", FAULTS)
def test_a_known_answer(name, tapes):
    origins = [finding.origin for finding in ts.locate(*FAULTS[name].build()).findings]
    assert origins
    assert [finding.origin for finding in replayed(tapes).findings] == origins


def two_origins_in_a_scan(x):
    rows = jnp.stack([jnp.log(x[0]), jnp.sqrt(x[1])])
    return lax.scan(lambda _, row: (None, 2 * row), None, rows)[1][1]


PROGRAMS = {
    "a branch": (lambda x: lax.cond(jnp.log(x).sum() > 0, lambda: 1, lambda: 2), "clean"),
    "a test in Python": (lambda x: bool(jnp.isnan(jnp.log(x)).any()), "clean"),
    "a median": (lambda x: jnp.median(jnp.log(x)), "findings"),
    "a trip through NumPy": (lambda x: 2 * jnp.asarray(np.array(jnp.log(x))), "findings"),
    "a value that only NumPy uses": (lambda x: np.isnan(jnp.log(x)).any(), "incomplete"),
    "two origins in a scan": (two_origins_in_a_scan, "findings"),
}


@pytest.mark.parametrize(("program", "verdict"), PROGRAMS.values(), ids=PROGRAMS)
def test_each_outcome(program, verdict, tapes):
    assert ts.locate(program, (table(),)).verdict == replayed(tapes).verdict == verdict


def test_the_replay_of_a_guarded_step(tapes):
    with pytest.raises(ts.NumericsError):
        ts.guard()(jax.jit(lambda x: jnp.log(x)))(table())
    assert replayed(tapes).findings[0].origin.op == "log"


def test_the_projects_ignore_entries(tapes, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.tensorsan]\nignore = ["noisy"]\n')
    monkeypatch.chdir(tmp_path)
    ts.locate(lambda x: (jax.named_scope("noisy")(jnp.log)(x), jnp.sqrt(x)), (table(),))
    report = replayed(tapes)
    assert [(finding.origin.op, bool(finding.entry)) for finding in report.findings] == [("sqrt", True)]
    assert [row.entry for row in report.ignored] == ["noisy"]


def test_a_replay_loads_no_framework(tapes):
    ts.locate(jnp.log, (table(),))
    program = """
import sys
from tensorsan._tracers.replay import replay
assert replay(sys.argv[1]).replayed[0].findings
assert not {"jax", "torch", "onnx", "onnxruntime"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program, jax_tape(tapes)], check=True)
