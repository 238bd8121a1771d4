"""A loss scaler skips its first steps, as it should. It also skips a late one, whose gradient is NaN at any scale."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.dynamic_scale import DynamicScale


@jax.jit
def step(w, scale, x):
    def loss_fn(w):
        h = (x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32)
        return jnp.sqrt((h * h).sum(-1)).mean()  # origin: singular_derivative

    scale, is_finite, loss, grad = scale.value_and_grad(loss_fn)(w)
    updates, _ = optimizer.update(grad, optimizer.init(w))
    return jnp.where(is_finite, w + updates, w), scale, loss


batches = np.random.default_rng(0).normal(size=(14, 4, 3)).astype("float32")
batches[12, 1] = 0
w, optimizer, scale = jnp.ones((3, 2)), optax.sgd(0.01), DynamicScale(scale=2.0**20)
for x in batches:
    w, scale, loss = step(w, scale, x)
    print(float(loss))
