"""A training step whose fixed gates overflow in each batch, and are right all the same: 1 / (1 + Inf) is 0."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def loss_fn(w, x, y):
    gates = 1 / (1 + jnp.exp(-200 * x))
    return ((gates @ w - y) ** 2).mean()


@jax.jit
def step(w, opt_state, x, y):
    loss, grads = jax.value_and_grad(loss_fn)(w, x, y)
    updates, opt_state = optimizer.update(grads, opt_state)
    return optax.apply_updates(w, updates), opt_state, loss


rng, w, optimizer = np.random.default_rng(0), jnp.zeros(4), optax.adam(0.1)
opt_state = optimizer.init(w)
for _ in range(20):
    x = rng.normal(size=(16, 4)).astype("float32")
    w, opt_state, loss = step(w, opt_state, x, x[:, 0] > 0)
    print(float(loss))
