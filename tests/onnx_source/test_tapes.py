"""A saved tape of an ONNX run gives the same report again, with no frontend."""

import gc

import numpy as np
import pytest

import tensorsan as ts
from onnx_source.graphs import saved, single
from tensorsan._tracers.replay import replay

CONSTANTS = {
    "two": np.float32(2),
    "weight": np.ones((2, 2), np.float32),
    "broken": single(1, np.nan),
    "at0": np.int64(0),
    "at1": np.int64(1),
}
BRANCH = """y = If(c) <then_branch = one () => (float[] a) { a = Neg(two) },
    else_branch = other () => (float[] b) { b = Abs(two) }>"""
LOOP = """y = Loop("", "", e) <body = turn (int64 i, bool going, float v) => (bool again, float next)
    { next = Neg(v)  done = Less(v, two)  again = Not(done) }>"""
MODELS = {
    "an output": ("y = Sqrt(x)", ["NaN in the output y"]),
    "a weight": ("y = Mul(x, broken)", ["NaN in the output y"]),
    "a dropped NaN": ("r = Sqrt(x)  h = Hardmax(r)  y = Add(h, x)", ["NaN turned into a finite number by Hardmax"]),
    "a branch": (
        f"r = Sqrt(x)  h = MatMul(r, weight)  e = Gather(h, at0)  c = Greater(e, two)  {BRANCH}",
        ["NaN decides Greater"],
    ),
    "an endless loop": (f"r = Sqrt(x)  h = MatMul(r, weight)  e = Gather(h, at0)  {LOOP}", ["NaN decides Less"]),
    # The node that fails could read only the second of the two dropped NaNs.
    "a run that fails": (
        """r = Sqrt(x)  h = Hardmax(r)  none = Sub(h, h)
        l = Log(x)  g = Hardmax(l)  y = own.Plugin(none, g)""",
        ["NaN turned into a finite number by Hardmax"],
    ),
}


@pytest.fixture(autouse=True)
def no_collection():
    """A reference cycle would keep spent values alive, and so change the findings of a run that fails."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(("body", "symptoms"), MODELS.values(), ids=MODELS)
def test_a_replay_gives_the_same_report(tmp_path, monkeypatch, body, symptoms):
    monkeypatch.setenv("TENSORSAN_TAPES", str(tmp_path / "tapes"))
    path = saved(tmp_path, f"g (float[2] x) => (float[] y) {{ {body} }}", **CONSTANTS)
    report = ts.locate(path, (single(-1, 1),))
    assert [finding.symptom.what for finding in report.findings] == symptoms
    (tape,) = (tmp_path / "tapes").iterdir()
    reports = replay(tape)
    assert reports.saved
    assert reports.replayed == reports.saved


def test_the_projects_ignore_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSAN_TAPES", str(tmp_path / "tapes"))
    (tmp_path / "pyproject.toml").write_text('[tool.tensorsan]\nignore = ["y"]\n')
    monkeypatch.chdir(tmp_path)
    ts.locate(saved(tmp_path, "g (float[2] x) => (float[] y) { y = Sqrt(x) }"), (single(-1, 1),))
    (tape,) = (tmp_path / "tapes").iterdir()
    (report,) = replay(tape).replayed
    assert (report.findings, [row.entry for row in report.ignored]) == ((), ["y"])
