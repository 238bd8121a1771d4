"""The JAX side of a comparison."""

from tensorsan._frontends.jax.results.frontend import JaxResults

__all__ = ["JaxResults"]
