"""The guard for JAX."""

from tensorsan._guard.jax.guard import claims, guarded

__all__ = ["claims", "guarded"]
