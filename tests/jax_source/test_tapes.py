"""A saved tape of a JAX call gives the same report again, with no frontend."""

import pytest

import tensorsan as ts
from jax_source.programs import FAULTS
from tensorsan._tracers.replay import replay


@pytest.fixture
def replayed(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSAN_TAPES", str(tmp_path))
    return lambda: replay(*tmp_path.iterdir())


@pytest.mark.parametrize("name", FAULTS)
def test_a_known_answer(name, replayed):
    report = ts.locate(*FAULTS[name].build())
    reports = replayed()
    assert report.findings and reports.replayed == reports.saved
