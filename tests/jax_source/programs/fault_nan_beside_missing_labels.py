"""An accuracy leaves out labels that are NaN. A late batch makes predictions NaN, and they count as misses."""

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def accuracy(w, x, y):
    predicted = jnp.log1p(x) @ w  # origin: domain_error
    return (jnp.abs(predicted - y) < 0.5).sum() / (~jnp.isnan(y)).sum()


rng, w = np.random.default_rng(0), jnp.ones((3, 2))
for batch in range(6):
    x, y = rng.random((8, 3), "float32"), rng.random((8, 2), "float32")
    y[batch] = np.nan
    if batch == 5:
        x[:3] -= 2
    print(float(accuracy(w, x, y)))
