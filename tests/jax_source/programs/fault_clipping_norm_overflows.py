"""The norm of large gradients overflows float32, so clipping makes them all zero and training stands still."""

import jax
import jax.numpy as jnp
import optax

optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))


@jax.jit
def step(w, opt_state, x):
    loss, grads = jax.value_and_grad(lambda w: (jnp.exp(x @ w) - x @ w).mean())(w)
    updates, opt_state = optimizer.update(grads, opt_state)  # origin: absorbed_overflow
    return optax.apply_updates(w, updates), opt_state, loss


w = jnp.ones(3)
opt_state = optimizer.init(w)
for scale in (1, 1, 1, 25, 25):
    w, opt_state, loss = step(w, opt_state, scale * jnp.ones((4, 3)))
    print(float(loss))
