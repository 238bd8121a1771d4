"""An Equinox model predicts a mean and a scale, and nothing keeps the scale positive. All arguments are donated."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax


def nll(model, x, y):
    mean, raw = jax.vmap(model)(x).T
    scale = 1.5 + raw
    log_scale = jnp.log(scale)  # origin: domain_error
    return (log_scale + 0.5 * ((y - mean) / scale) ** 2).mean()


@eqx.filter_jit(donate="all")
def make_step(model, opt_state, x, y):
    loss, grads = eqx.filter_value_and_grad(nll)(model, x, y)
    updates, opt_state = optim.update(grads, opt_state)
    return eqx.apply_updates(model, updates), opt_state, loss


model = eqx.nn.Linear(3, 2, key=jax.random.key(0))
optim = optax.sgd(0.02)
opt_state = optim.init(eqx.filter(model, eqx.is_array))
rng = np.random.default_rng(0)
losses = []
for step in range(10):
    x = rng.normal(size=(8, 3)).astype("float32") * (0.2 if step < 6 else 20)
    model, opt_state, loss = make_step(model, opt_state, jnp.asarray(x), jnp.asarray(x[:, 0]))
    losses.append(loss)
print("mean loss", jnp.stack(losses).mean())
