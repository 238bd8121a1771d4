"""No `jit` at all: gradient descent on an angle between vectors, which are parallel at the start."""

import jax
import jax.numpy as jnp


def angle(v, target):
    cosine = v @ target
    return jnp.arccos(jnp.clip(cosine, -1.0, 1.0))  # origin: singular_derivative


v, target = jnp.array([1.0, 0.0]), jnp.array([1.0, 0.0])
for _ in range(3):
    v = v + 0.1 * jax.grad(angle)(v, target)
print(v)
