"""Flax's DynamicScale in float16. The first steps overflow and are skipped, and the gradient's norm is logged."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.dynamic_scale import DynamicScale

model, optimizer = nn.Dense(2, dtype=jnp.float16), optax.sgd(0.05)


@jax.jit
def train_step(params, opt_state, scale, x):
    def loss_fn(params):
        return ((model.apply(params, x).astype(jnp.float32) - 3) ** 2).mean()

    scale, is_finite, loss, grads = scale.value_and_grad(loss_fn)(params)
    updates, new_opt_state = optimizer.update(grads, opt_state)
    new = optax.apply_updates(params, updates), new_opt_state
    params, opt_state = jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), new, (params, opt_state))
    return params, opt_state, scale, {"loss": loss, "grad_norm": optax.tree.norm(grads), "scale": scale.scale}


x = jax.random.normal(jax.random.key(1), (4, 3))
params = model.init(jax.random.key(0), x)
opt_state, scale = optimizer.init(params), DynamicScale()
for _ in range(8):
    params, opt_state, scale, metrics = train_step(params, opt_state, scale, x)
    print(jax.device_get(metrics))
