"""ONNX as a source of the tape: a model runs on ONNX Runtime one node at a time."""

from importlib.util import find_spec

from tensorsan._errors import TensorsanError

if not (find_spec("onnx") and find_spec("onnxruntime")):
    raise TensorsanError('ONNX models need onnx and onnxruntime: pip install "tensorsan[onnx]"')

from tensorsan._onnx.recorder import locate

__all__ = ["locate"]
