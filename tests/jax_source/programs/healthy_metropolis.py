"""A Metropolis sampler in a Python loop. A proposal outside the support has a NaN density, and is turned down."""

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def log_density(rate):
    return 0.5 * jnp.log(rate) - 2 * rate


rng = np.random.default_rng(0)
rate, samples = jnp.array(0.5), []
for _ in range(30):
    proposal = rate + rng.normal()
    if np.log(rng.random()) < log_density(proposal) - log_density(rate):
        rate = proposal
    samples.append(rate)
print(jnp.stack(samples).mean())
