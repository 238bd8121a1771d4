"""The frontend for ONNX. A model runs on ONNX Runtime one node at a time."""

from tensorsan._imports import require

require("onnx", "onnx", "an ONNX model")
require("onnxruntime", "onnx", "an ONNX model")
