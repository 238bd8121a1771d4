"""Causes and absorbed overflows, which a rerun in a wider format shows."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import tensorsan as ts
from onnx_source.graphs import half, saved, single, strictly
from tensorsan._frontends.onnx.model import load
from tensorsan._tracers.onnx import trace

CONSTANTS = {
    "ones": np.ones(4, np.float32),
    "zeros": np.zeros(4, np.float32),
    "pair": np.ones(2, np.float32),
    "small": np.float32([[[1, 2, 3, 4], [4, 1, 2, 2]]]),
    "ids": np.int32([[0, 1]]),
    "table": np.int64([2, 4]),
    "positions": np.zeros((2, 4), np.float32),
}
NORMS = [
    "y = LayerNormalization(x, ones)",
    "y, mean, reciprocal = LayerNormalization(x, ones, zeros)",
    "y = RMSNormalization(x, ones)",
    "y = SimplifiedLayerNormalization(x, ones)",
    "y = InstanceNormalization(x, pair, pair)",
    "y = GroupNormalization<num_groups=2>(x, pair, pair)",
    "y = LpNormalization(x)",
    "y = MeanVarianceNormalization<axes=[2]>(x)",
    'flat = Reshape(x, table)  y = ai.onnx.ml.Normalizer<norm="L2">(flat)',
    "y = com.microsoft.SkipLayerNormalization(x, small, ones)",
    "y = com.microsoft.SkipLayerNormalization(small, x, ones, zeros, ones)",
    "y = com.microsoft.SkipSimplifiedLayerNormalization(small, x, ones)",
    """words = Reshape(x, table)
        y, at = com.microsoft.EmbedLayerNormalization(ids, "", words, positions, "", ones, zeros)""",
]


def origins(report):
    return [(finding.origin.node, finding.cause) for finding in report.findings]


@pytest.mark.parametrize("body", NORMS)
@pytest.mark.parametrize("size", [1e18, 1e20, 1e38])
def test_a_fused_norm_is_a_finding_just_when_its_variance_overflows(tmp_path, body, size):
    path = saved(tmp_path, f"g (float[1, 2, 4] x) => (float[] y) {{ {body} }}", opset=23, **CONSTANTS)

    def run(size):
        return strictly(path, {"x": single([[size, -size, size / 2, -size / 2], [1e-3, 2e-3, 0, 0]])})

    (report, outputs), (_, right) = run(size), run(1e10)
    is_right = np.allclose(outputs["y"], right["y"], atol=1e-5)
    cause = "absorbed_overflow" if np.isfinite(outputs["y"]).all() else "overflow"
    assert (origins(report), report.warnings) == ([] if is_right else [("y", cause)], ())
    assert is_right or size > 1e18


def test_a_layer_norm_that_gives_zeros(tmp_path):
    path = saved(tmp_path, "g (float[1, 2] x) => (float[1, 2] y) { y = LayerNormalization(x, s) }", s=single(1, 1))
    assert origins(ts.locate(path, (single([1e20, -1e20]),))) == [("y", "absorbed_overflow")]


@pytest.mark.parametrize(
    "tail",
    [
        "n = Neg(q)  y = Exp(n)",
        "y = Tanh(q)",
        "y = Sigmoid(q)",
        "y = Erf(q)",
        "y = Atan(q)",
        "w = Cast<to=1>(q)  t = Tanh(w)  y = Cast<to=10>(t)",
        "y = Scan(q) <num_scan_inputs=1, body = turn (v) => (w) { w = Tanh(v) }>",
        "s = Scan(q) <num_scan_inputs=1, body = turn (v) => (w) { w = Neg(v) }>  y = Exp(s)",
    ],
)
@pytest.mark.parametrize(("by", "wrong"), [(1e-5, True), (0.5, False)])
def test_an_overflow_that_is_levelled_off_matters_if_the_number_is_wrong(tmp_path, tail, by, wrong):
    text = f"g (float16[n] x) => (float16[n] y) {{ p = Mul(x, x)  q = Mul(p, by)  {tail} }}"
    report = ts.locate(saved(tmp_path, text, by=np.float16(by)), (half(300, 1),))
    assert (origins(report), report.warnings) == ([("p", "absorbed_overflow")] * wrong, ())


def test_the_true_value_is_followed_through_an_op_that_only_the_reference_has_in_float64(tmp_path):
    nodes = "p = Mul(x, x)  l = LeakyRelu(p)  q = Mul(l, by)  y = Atan(q)"
    path = saved(tmp_path, f"g (float[n] x) => (float[n] y) {{ {nodes} }}", by=np.float32(2e-38))
    assert origins(ts.locate(path, (single(2e19, 1),))) == [("p", "absorbed_overflow")]
    report = ts.locate(path, (single(1e30, 1),))
    assert (report.verdict, report.warnings) == ("clean", ())


@pytest.mark.parametrize(
    ("element", "body", "x", "cause"),
    [
        ("float16", "y = Reciprocal(x)", half(1e-6, 0), "overflow"),
        ("float16", "y = Reciprocal(x)", half(0, 1e-6), "division_by_zero"),
        ("float", "y = Reciprocal(x)", single(1e-40, 0), "overflow"),
        ("float", "y = Sinh(x)", single(1000, 0), "overflow"),
        ("bfloat16", "y = Mul(x, x)", np.array([1e30, 0], ml_dtypes.bfloat16), "overflow"),
    ],
)
def test_the_cause_is_what_the_first_bad_element_is_in_float64(tmp_path, element, body, x, cause):
    path = saved(tmp_path, f"g ({element}[n] x) => ({element}[n] y) {{ {body} }}")
    assert origins(ts.locate(path, (x,))) == [("y", cause)]


@pytest.mark.parametrize("mask", ["m = Where(keep, zero, least)", "k = Where(keep, zero, least)  m = Add(k, k)"])
def test_a_mask_that_overflows_in_a_healthy_model_costs_no_wider_run(tmp_path, mask):
    nodes = f"{mask}  masked = Add(x, m)  wide = Cast<to=1>(masked)  y = Softmax(wide)"
    text = f"g (float16[2] x, bool[2] keep) => (float[2] y) {{ {nodes} }}"
    model = load(saved(tmp_path, text, zero=np.float16(0), least=np.float16(-65504)))
    with mock.patch.object(model.kernels, "run", wraps=model.kernels.run) as runs:
        report, _ = trace(model, {"x": half(1, -100), "keep": np.array([True, False])})
    assert (report.verdict, len(report.ignored), runs.call_count) == ("clean", 1, len(model.plan.steps))
