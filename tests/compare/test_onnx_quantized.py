"""Models that onnxruntime.quantization has quantized, against the model from which they were made."""

import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from torch import nn

import tensorsan as ts
from compare.calls import assert_clean, refusal

FORMATS = ["QDQ", "QOperator"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU6(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 32), nn.Sigmoid()
    path, x = tmp_path_factory.mktemp("quantized") / "model.onnx", 5 * torch.randn(8, 3, 8, 8)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(nn.Sequential(*layers, nn.Linear(32, 16)), (x,), path, dynamo=False, input_names=["x"])
    return path, x.numpy()


def compare(original, format, spoil=lambda name, values: values, **options):
    (path, x), random = original, np.random.default_rng(0)
    batches = ({"x": 5 * random.standard_normal(x.shape, np.float32)} for _ in range(16))
    reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
    options = options or {"per_channel": True, "reduce_range": True}
    options["quant_format"], quantized = quantization.QuantFormat[format], path.with_name("quantized.onnx")
    quantization.quantize_static(path, quantized, reader, activation_type=quantization.QuantType.QUInt8, **options)
    model = onnx.load(quantized)
    for each in model.graph.initializer:
        values = numpy_helper.to_array(each)
        each.CopyFrom(numpy_helper.from_array(np.asarray(spoil(each.name, values.copy()), values.dtype), each.name))
    onnx.save(model, quantized)
    return ts.compare(quantized, (x,), against=path)


@pytest.mark.parametrize("format", FORMATS)
def test_static_quantization_is_only_rounding(original, format):
    assert_clean(compare(original, format))
    assert_clean(compare(original, format, weight_type=quantization.QuantType.QUInt8))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("tensor", "change", "cause"),
    [
        ("4.weight_quantized", lambda codes: codes // (1 + (np.arange(72) == 3)), "different_computation"),
        ("4.weight_scale", lambda scales: scales * 1.02, "different_computation"),
        ("/4/Gemm_output_0_scale", lambda scale: scale / 4, "lost_precision"),
    ],
)
def test_planted_fault_is_named(original, format, tensor, change, cause):
    report = compare(original, format, lambda name, values: change(values) if name == tensor else values)
    assert [(each.cause, each.origin.node.lstrip("/")[0]) for each in report.findings] == [(cause, "4")], str(report)


@pytest.mark.parametrize("format", FORMATS)
def test_range_that_is_too_wide_is_reported_with_its_cost(original, format):
    report = compare(original, format, lambda name, values: values * (6 if name == "/4/Gemm_output_0_scale" else 1))
    assert report.verdict != "clean" and "values span only" in " ".join(str(report).split()), str(report)


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_packed_int4_weights_are_only_rounding_and_hide_no_wrong_code(is_symmetric, tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(96, 64), nn.Tanh(), nn.Linear(64, 32)), torch.randn(2, 8, 96)
    path, quantized = tmp_path / "model.onnx", tmp_path / "quantized.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), path, dynamo=False)
    (quantizer := MatMulNBitsQuantizer(onnx.load(path), block_size=32, is_symmetric=is_symmetric)).process()
    onnx.save(graph := quantizer.model.model, quantized)
    assert_clean(ts.compare(quantized, (x,), against=model))
    packed = next(each for each in graph.graph.initializer if each.name.endswith("Q4"))
    (values := numpy_helper.to_array(packed).copy()).flat[7] ^= 2
    packed.CopyFrom(numpy_helper.from_array(values, packed.name))
    onnx.save(graph, quantized)
    assert "not a rounding" in ts.compare(quantized, (x,), against=model).findings[0].explanation


def test_weights_of_another_checkpoint_are_refused(original):
    report = compare(original, "QOperator", lambda name, values: values[::-1] if "_quantized" in name else values)
    assert "is no rounding of" in refusal(report)


def test_kernel_that_saturates_is_named_on_the_cpus_where_it_does(original):
    report, (path, x) = compare(original, "QOperator", reduce_range=False), original
    exact, got = (
        ort.InferenceSession(each).run(None, {"x": x})[0] for each in (path, path.with_name("quantized.onnx"))
    )
    if np.linalg.norm(got - exact) < 0.02 * np.linalg.norm(exact):
        assert_clean(report)
    else:
        assert "reduce_range" in report.findings[0].fix
