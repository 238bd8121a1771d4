"""NNX attention that is written by hand, with a -Inf mask, remat, LAMB, and gradients accumulated over two calls."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.qkv = nnx.RMSNorm(8, rngs=rngs), nnx.Linear(8, 24, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, x):
        q, k, v = jnp.split(self.qkv(self.norm(x)), 3, -1)
        q, k = (each / jnp.linalg.norm(each, axis=-1, keepdims=True) for each in (q, k))
        scores = jnp.where(jnp.tri(5, dtype=bool), q @ k.mT * 8, -jnp.inf)
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        return x + weights / weights.sum(-1, keepdims=True) @ v


@nnx.jit
def train_step(model, optimizer, x):
    def loss_fn(model):
        return ((nnx.remat(Block.__call__)(model, x)[:, :-1] - x[:, 1:]) ** 2).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


model = Block(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.MultiSteps(optax.lamb(0.01), 2).gradient_transformation(), wrt=nnx.Param)
for seed in range(20):
    print(float(train_step(model, optimizer, jax.random.normal(jax.random.key(seed), (2, 5, 8)))))
