"""JAX as a source: every primitive of a call goes on the tape, also those inside jit and control flow."""

from tensorsan._jax.guard import claims, guarded
from tensorsan._jax.watcher import Watcher

__all__ = ["Watcher", "claims", "guarded"]
