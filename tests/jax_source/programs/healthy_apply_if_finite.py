"""Float16 with a fixed loss scale. `optax.apply_if_finite` skips the one step whose scaled gradients overflow."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

SCALE = 1024.0
optimizer = optax.apply_if_finite(optax.sgd(0.05), max_consecutive_errors=3)


def scaled_loss(w, x):
    y = x.astype(jnp.float16) @ w.astype(jnp.float16)
    return SCALE * ((y.astype(jnp.float32) - 1) ** 2).mean()


@jax.jit
def update(w, opt_state, grads):
    updates, opt_state = optimizer.update(grads / SCALE, opt_state)
    return optax.apply_updates(w, updates), opt_state


gradient = jax.jit(jax.value_and_grad(scaled_loss))
w = jnp.full(3, 0.5)
opt_state = optimizer.init(w)
rng = np.random.default_rng(0)
for step in range(8):
    loss, grads = gradient(w, rng.normal(size=(8, 3)).astype("float32") * (40 if step == 4 else 1))
    w, opt_state = update(w, opt_state, grads)
    print(float(loss) / SCALE)
print("skipped", int(opt_state.total_notfinite), w)
