"""Sampling in float16 as the temperature falls. The allowed scores overflow to -Inf, so a banned token is picked."""

import jax
import jax.numpy as jnp


@jax.jit
def pick(logits, allowed, temperature):
    scores = jnp.where(allowed, jax.nn.log_softmax(logits), -jnp.inf)
    scores = scores / temperature.astype(jnp.float16)  # origin: overflow
    return scores.argmax()


logits, allowed = jnp.array([12.0, 1.0, 3.0, 2.0], jnp.float16), jnp.array([False, True, True, True])
for temperature in (1.0, 0.1, 0.01, 0.001, 0.0001):
    print(int(pick(logits, allowed, jnp.array(temperature))))
