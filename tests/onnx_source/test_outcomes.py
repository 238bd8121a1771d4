"""A value that the graph handles is a warning, and one that does harm a finding."""

import numpy as np
import pytest

import tensorsan as ts
from onnx_source.graphs import saved, single

CONSTANTS = {
    "zero": np.float32(0),
    "two": np.float32(2),
    "nan": np.float32(np.nan),
    "weight": np.ones((2, 2), np.float32),
    "codes": np.ones((2, 2), np.int8),
    "tenth": np.float32(0.1),
    "at0": np.int64(0),
    "at1": np.int64(1),
}
BRANCH = """y = If(c) <then_branch = one () => (float[] a) { a = Neg(two) },
    else_branch = other () => (float[] b) { b = Abs(two) }>"""


def run(folder, body, x, output="float"):
    return ts.locate(saved(folder, f"g (float[2] x) => ({output}[] y) {{ {body} }}", **CONSTANTS), (x,))


def outcome(report):
    return [(finding.origin.node, finding.symptom.kind) for finding in report.findings]


def test_a_comparison_that_turns_a_nan_away_is_a_warning(tmp_path):
    body = "r = Sqrt(x)  big = Greater(r, x)  y = Where(big, x, zero)"
    report = run(tmp_path, body, single(-1, 1e-2))
    assert report.verdict == "clean"
    assert [note.what for note in report.warnings] == ["NaN from Sqrt in r was turned away by a comparison"]
    assert outcome(run(tmp_path, body, single(-1, -2))) == [("r", "choice")]


@pytest.mark.parametrize(
    "layer",
    [
        "h = MatMul(r, weight)",
        "w = DequantizeLinear(codes, tenth)  h = MatMul(r, w)",
        "w = Constant<value = float[2, 2] {1, 2, 3, 4}>()  h = MatMul(r, w)",
    ],
)
@pytest.mark.parametrize("scores", ["s = Concat<axis=0>(h, x)", "s = Gather(h, at0)"])
def test_a_comparison_of_a_model_s_output_is_a_finding(tmp_path, layer, scores):
    report = run(tmp_path, f"r = Sqrt(x)  {layer}  {scores}  y = Greater(s, two)", single(-1, 1), "bool")
    assert outcome(report) == [("r", "choice")]


@pytest.mark.parametrize(
    "scrub",
    [
        "bad = IsNaN(r)  y = Where(bad, two, r)",
        "fine = Equal(r, r)  y = Where(fine, r, two)",
        "y = ai.onnx.ml.Imputer<imputed_value_floats=[1.0], replaced_value_float=nan>(r)",
    ],
)
def test_scrubbing_is_harm_if_it_wipes_out_the_tensor(tmp_path, scrub):
    assert outcome(run(tmp_path, f"r = Sqrt(x)  {scrub}", single(-1, 1))) == []
    assert outcome(run(tmp_path, f"r = Sqrt(x)  {scrub}", single(-1, -2))) == [("r", "scrubbed")]


@pytest.mark.parametrize(
    "condition",
    [
        "e = Gather(r, at0)  c = Greater(e, two)",
        "e = Gather(r, at0)  c = IsNaN(e)",
        "e = Gather(r, at0)  bad = IsNaN(e)  c = Not(bad)",
        "bad = IsNaN(r)  f = Cast<to=1>(bad)  n = ReduceSum(f)  c = Greater(n, zero)",
        "bad = IsNaN(r)  i = Cast<to=7>(bad)  n = ReduceSum(i)  c = Equal(n, at0)",
    ],
)
@pytest.mark.parametrize(
    ("source", "first", "named"),
    [
        ("r = Sqrt(x)", -1, "Sqrt in r"),
        ("r = Identity(x)", np.nan, "the input x"),
        ("low = Less(x, zero)  r = Where(low, nan, x)", -1, "Constant in r"),
    ],
)
def test_a_nan_that_decides_a_branch_is_never_silent(tmp_path, condition, source, first, named):
    def notes(first):
        report = run(tmp_path, f"{source}  {condition}  {BRANCH}", single(first, 1))
        assert report.verdict == "clean"
        return [note.what for note in report.warnings if "did not reach" not in note.what]

    assert notes(first) == [f"NaN from {named} decides If in y"]
    assert notes(1) == []


def test_a_model_s_nan_that_decides_a_branch_is_a_finding(tmp_path):
    body = f"r = Sqrt(x)  h = MatMul(r, weight)  e = Gather(h, at0)  c = Greater(e, two)  {BRANCH}"
    assert outcome(run(tmp_path, body, single(-1, 1))) == [("r", "choice")]


@pytest.mark.parametrize("again", ["done = Less(root, two)  again = Not(done)", "again = Greater(root, two)"])
def test_a_loop_that_gets_past_a_nan_runs_to_its_end(tmp_path, again):
    body = f"""e = Gather(x, at0)  y = Loop("", "", e) <body = turn (int64 i, bool going, float v)
        => (bool again, float next) {{ root = Sqrt(v)  next = Add(v, two)  {again} }}>"""
    report = run(tmp_path, body, single(-5, 0))
    assert (report.verdict, report.unchecked) == ("clean", ())
    assert [note.what for note in report.warnings] == ["NaN from Sqrt in root decides Loop in y"]


def test_of_two_births_only_the_one_that_a_kernel_drops_is_blamed(tmp_path):
    body = """r = Sqrt(x)  n = Neg(x)  l = Log(n)  rows = Concat<axis=0>(r, l)
        shape = Constant<value_ints=[2, 2]>()  both = Reshape(rows, shape)  h = Hardmax(both)  y = Gather(h, at1)"""
    assert outcome(run(tmp_path, body, single(-1, 1))) == [("l", "choice")]
