"""A Flax Linen attention pool, trained on padded sequences. One sequence of a later batch is empty."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState


class Pool(nn.Module):
    @nn.compact
    def __call__(self, x, keep):
        scores = jnp.where(keep, nn.Dense(1)(x)[..., 0], -jnp.inf)
        weights = nn.softmax(scores)  # origin: masked_row
        return nn.Dense(1)((weights[..., None] * x).sum(1))[:, 0]


@jax.jit
def train_step(state, x, keep, y):
    loss, grads = jax.value_and_grad(lambda p: ((state.apply_fn(p, x, keep) - y) ** 2).mean())(state.params)
    return state.apply_gradients(grads=grads), loss


rng = np.random.default_rng(0)
model = Pool()
params = model.init(jax.random.key(0), jnp.ones((4, 5, 3)), jnp.ones((4, 5), bool))
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.05))
for step in range(8):
    lengths = np.array([5, 3, 0 if step == 5 else 2, 4])
    x = rng.normal(size=(4, 5, 3)).astype("float32")
    state, loss = train_step(state, x, np.arange(5) < lengths[:, None], x[:, 0, 0])
    print(f"step {step} loss {loss:.4f}")
