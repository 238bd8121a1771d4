"""flan-t5-small's encoder and MiniLM, as exported and as ONNX Runtime's converter leaves them."""

import os
import sys
import warnings

import filelock
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

import tensorsan as ts
from commands import call
from onnx_source.graphs import distance, strictly
from onnx_source.sentences import GIVEN, HOUSE, OTHERS

FLAN, MINILM = "google/flan-t5-small", "Xenova/all-MiniLM-L6-v2"
BUILD = """import sys, tensorrt_rtx as trt
logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
network, config = builder.create_network(), builder.create_builder_config()
profile = builder.create_optimization_profile()
assert trt.OnnxParser(network, logger).parse_from_file(sys.argv[1])
for name in "input_ids", "attention_mask":
    profile.set_shape(name, (1, 1), (1, 16), (4, 64))
config.add_optimization_profile(profile)
assert builder.build_serialized_network(network, config).nbytes
"""


def tokens(name, *texts):
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(list(texts))
    return {"input_ids": np.array([r.ids for r in rows]), "attention_mask": np.array([r.attention_mask for r in rows])}


def in_float16(path, folder):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), folder / "half.onnx")
    return folder / "half.onnx"


def export_encoder(path):
    import torch
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = transformers.T5EncoderModel.from_pretrained(FLAN).encoder

        def forward(self, input_ids, attention_mask):
            return self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    feed = tokens(FLAN, HOUSE)
    axes = {name: {0: "batch", 1: "tokens"} for name in (*feed, "hidden")}
    names = {"input_names": list(feed), "output_names": ["hidden"], "dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        example = tuple(map(torch.from_numpy, feed.values()))
        torch.onnx.export(Encoder().eval(), example, path, dynamo=False, opset_version=17, **names)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    path = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "flan-t5-small.onnx"
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            export_encoder(path)
    return path


def test_flan_t5_is_blamed_on_the_first_norm_that_overflows(encoder, tmp_path):
    report = ts.locate(in_float16(encoder, tmp_path), kwargs=tokens(FLAN, HOUSE))
    first = report.findings[0]
    assert (first.origin.node, first.cause) == ("/encoder/block.1/layer.0/layer_norm/Pow", "absorbed_overflow")
    assert first.origin.module == "encoder.block.1.layer.0.layer_norm"
    assert [(note.what, note.tensor) for note in report.warnings] == [("an output is all zeros", "hidden")]
    assert "/encoder/block.0/layer.0/SelfAttention/Log" in [birth.node for birth in report.ignored]


def test_flan_t5_is_clean_in_float32(encoder):
    feed = tokens(FLAN, HOUSE, "Hello")
    report, outputs = strictly(encoder, feed)
    assert report.verdict == "clean"
    assert distance(outputs["hidden"], ort.InferenceSession(encoder).run(None, feed)[0]) < 1e-5


def test_minilm_is_clean_on_padded_input(tmp_path):
    path, feed = hf_hub_download(MINILM, "onnx/model.onnx"), tokens(MINILM, GIVEN[1], "Hello")
    feed["token_type_ids"] = np.zeros_like(feed["input_ids"])
    assert ts.locate(path, kwargs=feed).verdict == "clean"
    report = ts.locate(in_float16(path, tmp_path), kwargs=feed)
    assert report.verdict == "clean"
    assert "/encoder/layer.0/attention/self/Add" in [birth.node for birth in report.ignored]
    report = ts.headroom(path, [feed])
    beyond = [layer for layer in report.headroom.layers if layer.max_abs > 65504]
    assert report.verdict == "clean"
    assert beyond
    assert all(layer.mask and not layer.kept for layer in beyond)


def test_headroom_writes_a_flan_t5_that_works(encoder, tmp_path):
    mixed = tmp_path / "mixed.onnx"
    report = ts.headroom(encoder, [tokens(FLAN, text) for text in GIVEN], write=mixed)
    assert report.findings[0].origin.node == "/encoder/block.1/layer.0/layer_norm/Pow"
    assert (report.headroom.held_out, report.headroom.error < 0.01) == (5, True)
    # docs/benchmarks-files.md takes its figures from what this prints.
    print(report)
    session = ort.InferenceSession(encoder)
    for feed in (*(tokens(FLAN, text) for text in OTHERS), tokens(FLAN, *OTHERS)):
        strict, outputs = strictly(mixed, feed)
        assert strict.verdict == "clean"
        error = distance(outputs["hidden"], session.run(None, feed)[0])
        print(f"error on other sentences: {error:.2%}")
        assert error < 0.01
    onnx.checker.check_model(mixed, full_check=True)
    graph = onnx.load(mixed).graph
    read = {name for node in graph.node if node.op_type == "MatMul" for name in node.input}
    sizes = [(np.prod(each.dims), each.data_type) for each in graph.initializer if each.name in read]
    share = sum(size for size, type in sizes if type == onnx.TensorProto.FLOAT16) / sum(size for size, _ in sizes)
    assert report.headroom.converted == pytest.approx(share)
    assert share >= 0.8
    built = call(sys.executable, "-c", BUILD, mixed, cwd=tmp_path)
    assert built.returncode == 0, built.stderr
