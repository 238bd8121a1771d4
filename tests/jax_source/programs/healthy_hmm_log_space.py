"""The forward algorithm of a left-to-right HMM in log space, where an impossible transition is -Inf."""

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp

log_moves = jnp.log(jnp.array([[0.6, 0.4, 0.0], [0.0, 0.7, 0.3], [0.0, 0.0, 1.0]]))
log_start = jnp.log(jnp.array([1.0, 0.0, 0.0]))


@jax.jit
def log_likelihood(means, observations):
    def advance(alpha, seen):
        return logsumexp(alpha[:, None] + log_moves, axis=0) - 0.5 * (seen - means) ** 2, None

    return logsumexp(jax.lax.scan(advance, log_start, observations)[0])


for seed in range(4):
    print(float(log_likelihood(jnp.arange(3.0), jax.random.normal(jax.random.key(seed), (6,)))))
