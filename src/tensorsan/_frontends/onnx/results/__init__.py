"""The ONNX side of a comparison."""

from tensorsan._frontends.onnx.results.frontend import OnnxResults

__all__ = ["OnnxResults"]
