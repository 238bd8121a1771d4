"""Gradients and the update are two jitted calls. A `where` hides a square root of a negative number from the loss."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import optax


def loss_fn(params, x):
    h = x @ params["w"] + params["b"]
    root = jnp.sqrt(h)  # origin: discarded_branch
    return jnp.where(h > 0, root, 0.0).mean()


@partial(jax.jit, donate_argnums=(0, 1))
def update(params, opt_state, grads):
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


params = {"w": jnp.full((3, 2), 0.3), "b": jnp.zeros(2)}
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.2))
opt_state = optimizer.init(params)
grad_fn = jax.jit(jax.grad(loss_fn))
x = jax.random.uniform(jax.random.key(0), (8, 3))
for _ in range(12):
    params, opt_state = update(params, opt_state, grad_fn(params, x))
with open("params.pkl", "wb") as file:
    pickle.dump(params, file)
