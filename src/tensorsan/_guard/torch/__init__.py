"""The guard for PyTorch."""

from tensorsan._guard.torch.guard import Guard
from tensorsan._guard.torch.loop_guard import LoopGuard
from tensorsan._guard.torch.step_guard import StepGuard

__all__ = ["Guard", "LoopGuard", "StepGuard"]
