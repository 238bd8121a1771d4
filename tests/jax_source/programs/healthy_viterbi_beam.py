"""Viterbi decoding with forbidden moves and padded steps, and a metric that is NaN for a class that is absent."""

import jax
import jax.numpy as jnp
import numpy as np

moves = jnp.where(jnp.tri(4, dtype=bool).T, 0.0, -jnp.inf)


@jax.jit
def decode(emissions, valid):
    def advance(best, step):
        scores = best[:, None] + moves + jax.nn.log_softmax(step[0])
        return jnp.where(step[1], scores.max(0), best), scores.argmax(0)

    best, pointers = jax.lax.scan(advance, jnp.full(4, -jnp.inf).at[0].set(0), (emissions, valid))
    return best, pointers[:, best.argmax()]


@jax.jit
def recall(predicted, labels):
    counts = (labels[:, None] == jnp.arange(4)).sum(0)
    right = ((labels == predicted)[:, None] & (labels[:, None] == jnp.arange(4))).sum(0)
    return jnp.where(counts > 0, right / counts, jnp.nan)


rng = np.random.default_rng(0)
for at in range(20):
    best, path = decode(rng.normal(size=(6, 4)).astype("float32"), np.arange(6) < 2 + at % 5)
    print(float(best.max()), float(jnp.nanmean(recall(path, np.array([0, 0, 1, 1, 2, 2])))))
