"""PyTorch as a source of the tape."""

from tensorsan._pytorch.tracer import Tracer

__all__ = ["Tracer"]
