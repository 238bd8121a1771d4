"""What can be wrong with a model, or with what it is given."""

from tensorsan._errors import TensorsanError


class ModelError(TensorsanError):
    """An ONNX model cannot be read, run or written."""


class NodeError(ModelError):
    """A node failed on its operands."""


class FeedError(TensorsanError, ValueError):
    """The inputs do not suit the model."""
