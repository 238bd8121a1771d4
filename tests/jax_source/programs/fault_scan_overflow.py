"""A simulation in `lax.scan` whose growth rate overflows. Its trajectory goes to NumPy."""

import jax
import jax.numpy as jnp
import numpy as np


def advance(level, shock):
    growth = jnp.exp(level)  # origin: overflow
    level = level + 0.5 * growth + shock
    return level, level


@jax.jit
def simulate(start, shocks):
    return jax.lax.scan(advance, start, shocks)[1]


shocks = 0.01 * jax.random.normal(jax.random.key(0), (20, 2))
for start in (-6.0, -4.0, 0.0):
    path = np.asarray(simulate(jnp.full(2, start), shocks))
    print(start, path[-1])
