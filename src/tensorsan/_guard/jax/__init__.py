"""The guard for JAX."""

from tensorsan._guard.jax.claims import claims
from tensorsan._guard.jax.guard import guarded

__all__ = ["claims", "guarded"]
