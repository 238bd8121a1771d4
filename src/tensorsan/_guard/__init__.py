"""The guard for PyTorch: one cheap look at each step, and a replay under the tracer of the step that goes bad."""

from tensorsan._guard.guard import Guard

__all__ = ["Guard"]
