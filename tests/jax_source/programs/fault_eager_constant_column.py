"""Features are standardised eagerly, and one is constant. The NaN does its harm later, in a jitted step."""

import jax
import jax.numpy as jnp
import numpy as np

raw = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
raw[:, 2] = 1.0
data = jnp.asarray(raw)
centred = data - data.mean(0)
features = centred / data.std(0)  # origin: division_by_zero
targets = data[:, 0] * 2


@jax.jit
def step(w, x, y):
    loss, grad = jax.value_and_grad(lambda w: ((x @ w - y) ** 2).mean())(w)
    return w - 0.1 * grad, loss


w = jnp.zeros(3)
for i in range(4):
    w, loss = step(w, features[4 * i : 4 * i + 4], targets[4 * i : 4 * i + 4])
print("final loss", loss.item())
