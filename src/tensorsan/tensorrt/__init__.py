"""Logging, error recording and checks for TensorRT's Python API: the full, lean, dispatch and RTX flavours."""

from tensorsan.tensorrt._listener import debug_listener
from tensorsan.tensorrt._logging import Handler, logger
from tensorsan.tensorrt._recorder import error_recorder
from tensorsan.tensorrt._views import view

__all__ = ["Handler", "debug_listener", "error_recorder", "logger", "view"]
