"""The tape that an ONNX model leaves in a comparison."""

import pickle

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import parser

from tensorsan._errors import TensorsanError
from tensorsan._frontends.onnx.results import OnnxResults
from tensorsan._trace.result_writer import ResultWriter
from tensorsan._trace.results import Kind, Lane, Recording

X = np.random.default_rng(0).standard_normal((8, 4)).astype(np.float32)
LAYER = """(float[8, 4] x) => (float[8, 4] y) <float[4] gain = {1.1, 2, 3, 4}> {
    [turn] t = Transpose(x)
    [back] b = Transpose(t)
    [half] h = Constant<value = float {0.5}>()
    [scale] s = Mul(b, h)
    [norm] n = LayerNormalization<epsilon = 0.001>(s, gain)
    [erf] y = Erf(n)
}"""
CANCELS = """(float16[8, 4] x) => (float16[8, 4] y) <float big = {3000}> {
    b = Cast<to = 10>(big)
    [square] s = Mul(x, x)
    [shift] t = Add(s, b)
    y = Sub(t, b)
}"""


@pytest.fixture
def saved(tmp_path):
    def save(graph):
        onnx.save(parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> g {graph}'), tmp_path / "model.onnx")
        return str(tmp_path / "model.onnx")

    return save


def record(path, feed, **recording):
    writer = ResultWriter(Recording(**recording))
    OnnxResults(writer).run(path, feed)
    return pickle.loads(pickle.dumps(writer.finish()))


def record_program(program, **recording):
    writer = ResultWriter(Recording(**recording))
    frontend = OnnxResults(writer)
    frontend.start()
    try:
        result = program()
    finally:
        frontend.stop()
    assert not frontend.returned([] if result is None else [("", result)])
    return writer.finish(), result


def errors(tape, output=-1):
    """Of the real value and of each lane, against the shadow."""
    real, wide, *lanes = tape.sketches_of(tape.outputs[output])["sums"]
    return [np.linalg.norm(each - wide) / np.linalg.norm(wide) for each in (real, *lanes)]


def test_each_node_has_its_kind_parents_place_and_arguments(saved):
    tape = record(saved(LAYER), [X])
    assert [(each.op, each.kind, each.place.node, each.parents) for each in tape.results[:8]] == [
        ("input", Kind.INPUT, "x", ()),
        ("Transpose", Kind.VIEW, "turn", (0,)),
        ("Transpose", Kind.VIEW, "back", (1,)),
        ("Constant", Kind.INPUT, "half", ()),
        ("Mul", Kind.COMPUTE, "scale", (2, 3)),
        ("initializer", Kind.INPUT, "norm", ()),
        ("LayerNormalization", Kind.COMPUTE, "norm", (4, 5)),
        ("Erf", Kind.COMPUTE, "erf", (6,)),
    ]
    assert tape.results[6].arguments == (("epsilon", 0.001),)
    assert tape.weights == {5: "gain"}
    assert [(output.kind, output.place.node) for output in tape.outputs] == [("value", "erf")]


def test_a_node_without_a_float64_kernel_is_computed_as_finely_as_can_be(saved):
    tape = record(saved(LAYER), None, shadow="float64")
    assert 0 < errors(tape)[0] < 1e-6
    assert max(tape.coarse.values(), default=0) <= np.finfo(np.float32).eps
    assert not tape.gaps


def test_a_lane_makes_the_error_of_its_own_node_only_and_the_shadow_keeps_the_unrounded_input(saved):
    path = saved(CANCELS)
    tape = record(path, {"x": X}, shadow="float32")
    assert [(each.op, each.dtype) for each in tape.results[:2]] == [("input", "float32"), ("Cast", "float16")]
    assert tape.sketches[tape.results[1].wide] == tape.sketches[tape.results[0].sketch]
    lines = {rounding.place.node: line for line, rounding in tape.lines.items()}
    lanes = Lane((lines["square"],)), Lane((lines["shift"],)), Lane((lines["shift"],), inverted=True)
    real, square, shift, others = errors(record(path, {"x": X}, shadow="float32", lanes=lanes))
    assert max(square, others) < 0.002 < 0.1 < min(real, shift)


def test_the_output_is_that_of_the_whole_session(saved):
    """It computes a chain of float16 nodes in float32."""
    tape = record(saved(CANCELS), [X])
    whole = tape.results[tape.outputs[0].result]
    assert whole.kind is Kind.KERNEL
    assert tape.results[whole.parents[0]].op == "Sub"


def test_a_loop_is_recorded_and_shadowed_inside(saved):
    graph = """(float16[8, 4] x) => (float16[4] total, float16[8, 4] rows) {
        start = ReduceMax<keepdims = 0>(x, axes)
        axes = Constant<value = int64[1] {0}>()
        total, rows = Scan<num_scan_inputs = 1, body = b (float16[4] sum, float16[4] row) => (next, out) {
            [add] next = Add(sum, row)
            out = Mul(next, row)
        }>(start, x)
    }"""
    tape = record(saved(graph), [X.astype(np.float16)], shadow="float32")
    assert sum(result.place.node == "add" for result in tape.results) == 8
    assert all(0 < errors(tape, output)[0] < 0.004 for output in (0, 1))


@pytest.mark.parametrize("close", [False, True])
def test_a_flipped_choice_is_followed_by_the_shadow_or_in_a_close_look_by_the_program(saved, close):
    path = saved("(float[3] x) => (int64[1] y) { h = Cast<to = 10>(x) \n y = ArgMax(h) }")
    session, x = ort.InferenceSession(path), np.array([1, 1.0001, 0], np.float32)
    tape, result = record_program(lambda: session.run(None, {"x": x})[0], shadow="float32", close=close)
    assert [flip.op for flip in tape.flips] == ["ArgMax"]
    assert [output.kind for output in tape.outputs] == (["value"] if close else ["scores", "value"])
    assert not close or result == 1


def test_a_quantization_is_coarse(saved):
    graph = """(float[8, 4] x) => (float[8, 4] y) <float scale = {0.03}, int8 zero = {0}> {
        s = Sin(x)
        q = QuantizeLinear(s, scale, zero)
        y = DequantizeLinear(q, scale, zero)
    }"""
    tape = record(saved(graph), [X], shadow="float64")
    assert {tape.results[result].op: step for result, step in tape.coarse.items()} == dict.fromkeys(
        ("QuantizeLinear", "DequantizeLinear"), 1 / 127
    )
    assert errors(tape)[0] < 1e-6


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_program_s_session_records_weights_once_and_follows_an_output_that_is_fed_back(saved, in_memory):
    path = saved(LAYER)
    session = ort.InferenceSession(onnx.load(path).SerializeToString() if in_memory else path)

    def program():
        return session.run(["y"], input_feed={"x": session.run(None, {"x": X})[0]})[0]

    tape, result = record_program(program, shadow="float64")
    assert np.array_equal(result, program())
    assert [each.op for each in tape.results if each.kind is Kind.INPUT] == ["input", "Constant", "initializer"]
    assert [output.how for output in tape.outputs] == ["returned['y']", "returned"]
    assert not tape.gaps


def test_a_run_that_cannot_be_repeated_is_unchecked(saved, tmp_path):
    session = ort.InferenceSession(saved(LAYER))
    (tmp_path / "model.onnx").unlink()

    def program():
        session.run(None, {"x": X})
        binding = session.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_output("y")
        session.run_with_iobinding(binding)

    assert len(record_program(program)[0].gaps) == 2


def test_bad_inputs_are_an_error(saved):
    with pytest.raises(TensorsanError, match=r"has the shape \[4, 8\]"):
        record(saved(LAYER), [X.T])
    with pytest.raises(TensorsanError, match="2 unnamed inputs"):
        record(saved(LAYER), [X, X])


@pytest.mark.parametrize(
    ("node", "inside"),
    [
        ("LayerNormalization(x, ones)", "normalized"),
        ("RMSNormalization(x, ones)", "normalized"),
        ("Attention<is_causal = 1>(x, x, eye)", "weights"),
    ],
)
def test_a_close_look_opens_a_fused_node(saved, node, inside):
    constants = f"float[4] ones = {{1, 1, 1, 1}}, float[1, 1, 4, 4] eye = {{{str(np.eye(4).ravel().tolist())[1:-1]}}}"
    path = saved(f"(float[1, 1, 4, 4] x) => (float[1, 1, 4, 4] y) <{constants}> {{ y = {node} }}")
    tape = record(path, None, shadow="float64", close=True)
    whole = tape.results[tape.outputs[0].result]
    inner = tape.results[whole.parents[0]]
    assert inner.op == f"{whole.op} ({inside})"
    np.testing.assert_allclose(*tape.sketches[[inner.wide, whole.wide]]["sums"], atol=1e-5)
    assert not tape.gaps
