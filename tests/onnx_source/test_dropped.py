"""A NaN that a node turns into a finite number, and one that is rightly left out."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.quantization import quantize_dynamic

import tensorsan as ts
from onnx_source.graphs import saved, single

RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "zero": np.float32(0),
    "tenth": np.float32(0.1),
    "nan": np.float32(np.nan),
    "byte": np.uint8(0),
    "codes": RANDOM.integers(1, 99, (4, 3), np.uint8),
    "whole": single([0, 0, 3, 3]),
    "corner": single([2, 2, 3, 3]),
    "kernel": np.ones((1, 1, 1, 1), np.float32),
    "halve": single(1, 1, 0.5, 0.5),
    "keep": np.arange(16).reshape(4, 4) != 1,
    "lower_rows": np.float32([[0], [1], [1], [1]]),
    "recurrent": np.ones((1, 1, 1), np.float32),
    "one_step": np.int32([1]),
    "labels": np.int64([2, 2, 2, 2]),
    **{f"at{index}": np.int64([index]) for index in range(5)},
    "square": np.int64([4, 4]),
    "steps": np.int64([16, 1, 1]),
}
QUANTIZED_PRODUCT = "com.microsoft.DynamicQuantizeMatMul(r, codes, tenth)"
HARDMAX = "h = Hardmax(r)  "
TREE = """ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2],
    nodes_featureids=[1, 0, 0], nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values=[500.0, 0.0, 0.0],
    nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0], nodes_missing_value_tracks_true=[1, 0, 0],
    target_treeids=[0, 0], target_nodeids=[1, 2], target_ids=[0, 0], target_weights=[1.0, 2.0]>"""


def run(folder, body, second=-1.0):
    """`r` is a square root, and its element [0, 0, 0, 1] is that of `second`."""
    path = saved(folder, f"g (float[1, 1, 4, 4] x) => (float[] y) {{ r = Sqrt(x)  {body} }}", **CONSTANTS)
    x = np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4)
    x.flat[1] = second
    return ts.locate(path, (x,))


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (f"y = {QUANTIZED_PRODUCT}", "com.microsoft.DynamicQuantizeMatMul"),
        ('y = RoiAlign<mode="max">(r, whole, at0)', "RoiAlign"),
        (f"{HARDMAX} y = Slice(h, at0, at1, at2)", "Hardmax"),
        (f"{HARDMAX} a = Add(h, whole)  b = Softmax(a)  y = ReduceMax(b)", "Hardmax"),
        (f"{HARDMAX} i = ArgMax<axis=3>(h)  y = Cast<to=1>(i)", "Hardmax"),
        (f"{HARDMAX} parts = SplitToSequence<axis=2>(h)  y = ConcatFromSequence<axis=2>(parts)", "Hardmax"),
        (f"{HARDMAX} y = Scan(h) <num_scan_inputs=1, body = turn (v) => (w) {{ w = Neg(v) }}>", "Hardmax"),
        (f"{HARDMAX} y = own.Plugin(h)", "Hardmax"),
        ("all = ReduceSum(r)  row = Expand(all, at2)  y = Hardmax(row)", "Hardmax"),
    ],
)
@pytest.mark.parametrize(("second", "cause"), [(-1.0, "domain_error"), (np.nan, "bad_input")])
def test_a_result_that_depends_on_a_dropped_nan(tmp_path, body, op, second, cause):
    (finding,) = run(tmp_path, body, second).findings
    assert (finding.cause, finding.symptom.what) == (cause, f"NaN turned into a finite number by {op}")


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(r, at1, at4, at2)",
        "y = Gather<axis=3>(r, at0)",
        "y = Where(keep, r, zero)",
        "y = Trilu<upper=0>(r)",
        "y = CastLike(x, r)",
        "y = Pow(r, zero)",
        "top, y = Split<axis=2, num_outputs=2>(r)",
        "y = Conv<strides=[2, 2]>(r, kernel)",
        "y = MaxPool<kernel_shape=[1, 1], strides=[2, 2]>(r)",
        "y = AveragePool<kernel_shape=[1, 1], strides=[2, 2]>(r)",
        'y = Resize<nearest_mode="floor">(r, , halve)',
        'y = RoiAlign<mode="max">(r, corner, at0)',
        's = Reshape(r, steps)  y = RNN<hidden_size=1>(s, recurrent, recurrent, "", one_step)',
        "s = Reshape(r, square)  y = NegativeLogLikelihoodLoss(s, labels)",
        "s = Reshape(r, square)  y = ai.onnx.ml.Imputer<imputed_value_floats=[1.0], replaced_value_float=nan>(s)",
        f"{HARDMAX} y = Slice(h, at1, at4, at2)",
        f"{HARDMAX} a = Add(h, x)  y = Mul(a, lower_rows)",
        f"{HARDMAX} bad = IsNaN(r)  rows = ReduceMax(bad, at3)  y = Where(rows, zero, h)",
    ],
)
def test_a_nan_that_is_left_out(tmp_path, body):
    report = run(tmp_path, body)
    assert (report.verdict, report.warnings) == ("clean", ())


@pytest.mark.parametrize(
    "body",
    [
        "q = QuantizeLinear(r, tenth, byte)  p = QLinearMatMul(q, tenth, byte, codes, nan, byte, tenth, byte)",
        "p = QuantizeLinear(r, nan, byte)",
    ],
)
def test_a_nan_scale_that_ends_in_integers(tmp_path, body):
    (finding,) = run(tmp_path, f"{body}  y = DequantizeLinear(p, tenth, byte)", second=1.0).findings
    assert (finding.cause, finding.origin.tensor) == ("bad_weight", "nan")


def test_a_nan_in_the_input_that_the_first_node_drops(tmp_path):
    (finding,) = run(tmp_path, "y = com.microsoft.DynamicQuantizeMatMul(x, codes, tenth)", second=np.nan).findings
    assert (finding.cause, finding.origin.tensor) == ("bad_input", "x")


def test_a_tree_takes_missing_data_but_no_accident(tmp_path):
    body = f"s = Reshape(r, square)  y = {TREE}(s)"
    assert run(tmp_path, body, second=np.nan).verdict == "clean"
    assert [finding.origin.node for finding in run(tmp_path, body).findings] == ["r"]


def test_an_lstm_that_onnx_runtime_has_quantized(tmp_path):
    weights = {name: RANDOM.standard_normal((1, 16, width), np.float32) for name, width in (("w", 8), ("u", 4))}
    text = "g (float[3, 1, 8] x) => (float[3, 1, 1, 4] y) { r = Sqrt(x)  y = LSTM<hidden_size=4>(r, w, u) }"
    model, path = onnx.load(saved(tmp_path, text, **weights)), tmp_path / "quantized.onnx"
    del model.opset_import[1:]
    quantize_dynamic(model, path)
    x = np.ones((3, 1, 8), np.float32)
    assert ts.locate(path, (x,)).verdict == "clean"
    x.flat[1] = -1
    assert np.isfinite(ort.InferenceSession(path).run(None, {"x": x})[0]).all()
    assert ts.locate(path, (x,)).findings[0].symptom.what.endswith("DynamicQuantizeLSTM")
