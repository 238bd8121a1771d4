"""One batch has a sensor's fill value of 1e20. Its square overflows in a norm, and the model sees a row of zeros."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.RMSNorm(dtype=jnp.bfloat16)(x)  # origin: absorbed_overflow
        return nn.Dense(1, dtype=jnp.bfloat16)(nn.gelu(nn.Dense(8, dtype=jnp.bfloat16)(x)))


@jax.jit
def step(params, opt_state, x):
    loss, grads = jax.value_and_grad(lambda params: ((model.apply(params, x) - 1) ** 2).mean())(params)
    updates, opt_state = optimizer.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


batches = np.random.default_rng(0).normal(size=(8, 4, 6)).astype("float32")
batches[5, 2, 3] = 1e20
model, optimizer = Regressor(), optax.adam(0.01)
params = model.init(jax.random.key(0), batches[0])
opt_state = optimizer.init(params)
for x in batches:
    params, opt_state, loss = step(params, opt_state, x)
    print(float(loss))
