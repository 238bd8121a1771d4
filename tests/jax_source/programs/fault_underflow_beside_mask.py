"""A scorer returns masked log-probabilities. A late batch has a probability of 0, whose -Inf looks like the mask."""

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def score(logits, allowed):
    log_probs = jnp.log(jax.nn.softmax(logits))  # origin: division_by_zero
    return jnp.where(allowed, log_probs, -jnp.inf)


rng, allowed = np.random.default_rng(0), np.arange(6) < 4
for sharpness in (1, 2, 4, 8, 200):
    scores = score(sharpness * rng.normal(size=(3, 6)).astype("float32"), allowed)
    print("log-likelihood", float(scores[:, :4].sum()))
