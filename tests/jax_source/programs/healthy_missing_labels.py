"""Labels that are missing are NaN in the data, and the loss leaves them out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def loss_fn(w, x, y):
    known = ~jnp.isnan(y)
    errors = jnp.where(known, x @ w - jnp.nan_to_num(y), 0.0)
    return (errors**2).sum() / known.sum()


@jax.jit
def step(w, opt_state, x, y):
    loss, grads = jax.value_and_grad(loss_fn)(w, x, y)
    updates, opt_state = optimizer.update(grads, opt_state)
    return optax.apply_updates(w, updates), opt_state, loss


rng = np.random.default_rng(0)
x = rng.normal(size=(32, 3)).astype("float32")
y = np.where(rng.random(32) < 0.25, np.nan, x[:, 0]).astype("float32")
labels = jnp.asarray(y)
w, optimizer = jnp.zeros(3), optax.adam(0.1)
opt_state = optimizer.init(w)
for at in range(0, 32, 8):
    w, opt_state, loss = step(w, opt_state, x[at : at + 8], labels[at : at + 8])
    print(float(loss))
print("error", float(jnp.nanmean(jnp.abs(x @ w - labels))))
