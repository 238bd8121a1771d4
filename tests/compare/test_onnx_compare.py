"""ONNX models under `compare`, as a user runs them."""

import gc
import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper

import tensorsan as ts
from tensorsan._frontends.onnx.results import frontend


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True) for _ in range(2)]
    return torch.nn.Sequential(*layers).eval(), torch.randn(2, 5, 16)


@pytest.fixture(scope="module", params=["torchscript", "dynamo"])
def exported(request, encoder, tmp_path_factory):
    model, x = encoder
    path = tmp_path_factory.mktemp("exported") / "encoder.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), path, dynamo=request.param == "dynamo", verbose=False)
    # The exporter's wrapper would pass for the model that holds the encoder.
    gc.collect()
    return path


def nodes(model, op):
    return [node for node in model.graph.node if node.op_type == op]


def another_epsilon(model):
    node = nodes(model, "LayerNormalization")[1]
    next(each for each in node.attribute if each.name == "epsilon").f = 1e-2
    return {node.name}


def another_op(model):
    node = nodes(model, "Softmax")[1]
    node.op_type = "LogSoftmax"
    return {node.name}


def another_constant(model):
    """The scale of the first layer's queries."""
    makers = {node.output[0]: node for node in model.graph.node}
    node = makers[makers[nodes(model, "Softmax")[0].input[0]].input[0]]
    assert node.op_type == "Mul"
    node.input[1] = "changed"
    constant = onnx.helper.make_node(
        "Constant", [], ["changed"], "changed", value=numpy_helper.from_array(np.float32(0.5))
    )
    model.graph.node.insert(0, constant)
    return {node.name, "changed"}


def test_an_export_is_only_rounding(encoder, exported):
    model, x = encoder
    assert ts.compare(model, (x,), against=exported).verdict == "clean"
    assert ts.compare(exported, (x,), against=model).verdict == "clean"


@pytest.mark.parametrize("against", ["float64", "itself"])
def test_a_healthy_model_is_only_rounding(encoder, exported, against):
    assert ts.compare(exported, encoder[1:], against=against).verdict == "clean"


@pytest.mark.parametrize(
    ("change", "module"), [(another_epsilon, "0.norm2"), (another_op, "1.self_attn"), (another_constant, "0.self_attn")]
)
def test_the_changed_node_is_named(encoder, exported, change, module, tmp_path):
    (model, x), proto, path = encoder, onnx.load(exported), tmp_path / "changed.onnx"
    names = change(proto)
    onnx.save(proto, path)
    assert ts.compare(path, (x,), against=model).findings[0].origin.node in names
    assert ts.compare(model, (x,), against=path).findings[0].origin.module == module


@pytest.mark.parametrize("exported", ["torchscript"], indirect=True)
def test_what_python_makes_of_a_session_s_result_is_compared(encoder, exported):
    session = onnxruntime.InferenceSession(exported)

    def scoring(ddof):
        return lambda x: print(session.run(None, {session.get_inputs()[0].name: x})[0].std(ddof=ddof))

    assert ts.compare(scoring(0), (encoder[1].numpy(),), against=scoring(0)).verdict == "clean"
    assert ts.compare(scoring(1), (encoder[1].numpy(),), against=scoring(0)).verdict == "incomplete"


def test_a_fault_of_the_graph_optimizer_is_no_all_clear(encoder, exported, monkeypatch):
    run_whole, (model, x) = frontend._run_whole, encoder
    monkeypatch.setattr(frontend, "_run_whole", lambda *args: [each * 1.01 for each in run_whole(*args)])
    assert [each.cause for each in ts.compare(exported, (x,), against=model).findings] == ["compiler_mismatch"]
    assert ts.compare(model, (x,), against=exported).verdict != "clean"
    assert ts.compare(exported, (x,), against="float64").verdict == "incomplete"


@pytest.mark.parametrize("exported", ["torchscript"], indirect=True)
def test_a_script_s_session_is_compared(exported, tmp_path):
    (tmp_path / "serve.py").write_text(
        "import sys, numpy as np, onnxruntime as ort\n"
        "session = ort.InferenceSession(sys.argv[1])\n"
        "x = np.random.default_rng(0).standard_normal((2, 5, 16), np.float32)\n"
        "print(session.run(None, {session.get_inputs()[0].name: x})[0].shape)\n"
    )
    command = [sys.executable, "-m", "tensorsan", "compare", "--against", "float64", "serve.py", exported]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "(2, 5, 16)\n")
    assert "only rounding" in done.stderr
