"""Linen attention with an additive -Inf bias that is made once and passed to each step, which donates its state."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x, bias):
        scores = nn.Dense(4)(x) @ x.swapaxes(1, 2) + bias
        return nn.softmax(scores) @ x, scores


@partial(jax.jit, donate_argnums=0)
def train_step(state, x, bias):
    def loss_fn(params):
        y, scores = state.apply_fn(params, x, bias)
        return ((y[:, :-1] - x[:, 1:]) ** 2).mean(), scores

    (loss, scores), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads), loss, scores


bias = jnp.log(jnp.tril(jnp.ones((5, 5))))
x = jax.random.normal(jax.random.key(1), (2, 5, 4))
model = Attention()
state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), x, bias), tx=optax.sgd(0.1))
for _ in range(20):
    state, loss, scores = train_step(state, x, bias)
    print(float(loss))
print(scores[0, 1])
