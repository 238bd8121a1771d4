"""ONNX's own node tests give their expected outputs here wherever ONNX Runtime, given the whole model, does.

Every third runs by default, and all with subgraphs, sequences or optionals; TENSORSAN_TEST_ALL_SAMPLES=1 runs them all.
"""

import os
import re
import warnings

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

from tensorsan._frontends.onnx import feeds
from tensorsan._frontends.onnx.control import CONTROL
from tensorsan._frontends.onnx.model import load
from tensorsan._tracers.onnx import trace

EVERY = 1 if os.environ.get("TENSORSAN_TEST_ALL_SAMPLES") else 3
# These graphs of float16 nodes expect what only float32 intermediates give. ONNX's own evaluator rounds as we do.
HIDDEN_ROUNDING = re.compile(r"test_(logsoftmax_small_log_probability_float16_.*|attention_4d_causal_fp16)_expanded")


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def compare(got, right, case):
    if right is None or isinstance(right, list):
        assert (got is None) == (right is None)
        for one, other in zip(got or (), right or (), strict=True):
            compare(one, plain(other), case)
    elif right.dtype.kind in "OUS":
        np.testing.assert_array_equal(got.astype(str), right.astype(str), strict=False)
    else:
        assert (got.dtype, got.shape) == (right.dtype, right.shape)
        rtol = 2**-6 if right.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(got.astype(np.complex128), right.astype(np.complex128), rtol, case.atol)


def on_runtime(case, feed, path):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(case.model.SerializeToString(), options).run(None, feed)


def traced(case, feed, path):
    onnx.save(case.model, path)
    model = load(path)
    return list(trace(model, feeds.prepare(model, feed)[0])[1].values())


def feed_of(case):
    return {each.name: plain(value) for each, value in zip(case.model.graph.input, case.data_sets[0][0], strict=False)}


def failure(run, case, path):
    try:
        compare(run(case, feed_of(case), path), list(case.data_sets[0][1]), case)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def test_node_tests(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
        own = (case for case in cases if any(node.op_type in CONTROL for node in case.model.graph.node[:3]))
        chosen = {case.name: case for case in (*cases[::EVERY], *own)}
        ours = {name: failure(traced, case, tmp_path / "model.onnx") for name, case in chosen.items()}
        # Only the full run counts all that ONNX Runtime passes.
        asked = (name for name in chosen if ours[name] or EVERY == 1)
        theirs = {name for name in asked if not failure(on_runtime, chosen[name], None)}
    passed = list(ours.values()).count(None)
    print(f"of {len(chosen)}, tensorsan passes {passed}", f"and ONNX Runtime {len(theirs)}" * (EVERY == 1))
    assert passed > len(chosen) / 2
    wrong = {name: ours[name] for name in theirs if ours[name]}
    for name in filter(HIDDEN_ROUNDING.match, list(wrong)):
        case, path = chosen[name], tmp_path / "model.onnx"
        (got,), (strict,) = traced(case, feed_of(case), path), ReferenceEvaluator(case.model).run(None, feed_of(case))
        np.testing.assert_allclose(got, strict, rtol=2**-9)
        del wrong[name]
    assert wrong == {}
