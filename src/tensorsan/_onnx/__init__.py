"""ONNX as a source of the tape: a model runs on ONNX Runtime one node at a time."""

from tensorsan._imports import require

require("onnx", "onnx", "an ONNX model")
require("onnxruntime", "onnx", "an ONNX model")

from tensorsan._onnx.runs import locate  # noqa: E402

__all__ = ["locate"]
