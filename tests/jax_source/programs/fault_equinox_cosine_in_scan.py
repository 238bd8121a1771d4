"""A recurrent state grows until its length overflows float32. The cosine loss stays finite, and so do the gradients."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax


def loss_fn(readout, x):
    def advance(h, row):
        h = 3 * h + row
        length = jnp.linalg.norm(h)  # origin: absorbed_overflow
        return h, readout(h / length)

    return (jax.lax.scan(advance, jnp.ones(4), x)[1] ** 2).mean()


@eqx.filter_jit
def step(readout, opt_state, x):
    loss, grads = eqx.filter_value_and_grad(loss_fn)(readout, x)
    updates, opt_state = optimizer.update(grads, opt_state)
    return eqx.apply_updates(readout, updates), opt_state, loss


readout, optimizer = eqx.nn.Linear(4, 2, key=jax.random.key(0)), optax.adam(0.01)
opt_state = optimizer.init(readout)
for length in (16, 16, 48):
    readout, opt_state, loss = step(readout, opt_state, jax.random.normal(jax.random.key(1), (length, 4)))
    print(float(loss))
