"""`tensorsan run model.onnx` and `tensorsan headroom`, as a user types them."""

import sys

import numpy as np
import pytest

import tensorsan as ts
from commands import TENSORSAN, call, run
from onnx_source.graphs import half, saved, single, strictly

TWICE = "g (%s[n] x) => (%s[n] y, %s[n] z) { a = Mul(x, x)  y = Div(a, x)  b = Mul(x, x)  z = Div(b, x) }"


@pytest.fixture
def folder(tmp_path):
    saved(tmp_path, TWICE.replace("%s", "float16"))
    saved(tmp_path, TWICE.replace("%s", "float"), name="wide.onnx")
    np.savez(tmp_path / "feed.npz", x=half(300))
    return tmp_path


def test_options_go_on_either_side(folder):
    first = run("model.onnx", "--inputs", "feed.npz", "--html", "page.html", cwd=folder)
    assert (first.status, first.stdout, len(first.report.findings)) == (3, "", 1)
    assert "Inf in the output y, born as Inf in a" in first.stderr
    assert "1 more finding (--keep-going lists them)" in first.stderr
    assert "Inf in the output y" in (folder / "page.html").read_text()
    both = run("--inputs", "feed.npz", "model.onnx", "--keep-going", cwd=folder)
    assert [finding.origin.node for finding in both.report.findings] == ["a", "b"]


def test_seeded_inputs_are_owned_up_to(folder):
    done = run("wide.onnx", "--shape", "n=7", cwd=folder)
    assert done.status == 0
    assert "seeded random ones were used (x [7])" in done.stderr


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("run wide.onnx --inputs feed.npz", "the input 'x' is float16. wide.onnx expects x: float32 [n]"),
        ("run model.onnx feed.npz", "give its inputs with --inputs"),
        ("run model.onnx --eager", "--eager applies to a program"),
        ("run --inputs feed.npz train.py", "--inputs applies to an ONNX model"),
        ("headroom wide.onnx --inputs feed.npz", "feed.npz: the input 'x' is float16"),
        ("headroom wide.onnx --dtype int8", "--dtype: the dtype is one of float16"),
    ],
)
def test_wrong_calls(folder, words, problem):
    done = call(*TENSORSAN, *words.split(), cwd=folder)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert problem in done.stderr


def test_a_missing_extra_is_one_line(folder):
    code = "import sys; sys.modules['onnxruntime'] = None; from tensorsan._cli import main; main()"
    done = call(sys.executable, "-c", code, "headroom", "wide.onnx", cwd=folder)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "needs the onnx extra: pip install onnx onnxruntime" in done.stderr


def test_headroom(folder):
    (folder / "batches").mkdir()
    for name, x in {"0.npz": 300, "batches/1.npz": 2, "batches/2.npz": 280}.items():
        np.savez(folder / name, x=single(x))
    words = "headroom --inputs 0.npz batches wide.onnx --write mixed.onnx --json report.json --html page.html"
    done = call(*TENSORSAN, *words.split(), cwd=folder)
    assert done.returncode == 3, done.stderr
    assert done.stdout.startswith("The model fails in float16, and is right with 4 nodes kept in float32.")
    assert "this covers only the inputs given (3 batches)" in done.stdout
    assert "on 1 held-out of 3 batches" in done.stdout
    assert ts.Report.load(folder / "report.json").headroom.written == "mixed.onnx"
    assert "4 nodes kept" in (folder / "page.html").read_text()
    assert strictly(folder / "mixed.onnx", [single(300)])[1]["y"] == 300
