"""The guard for PyTorch."""

from tensorsan._guard.torch.guard import Guard

__all__ = ["Guard"]
