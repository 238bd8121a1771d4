"""Flax NNX metric learning. A pair of equal samples has distance 0, where the norm has no derivative."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)


def loss_fn(model, a, b):
    distance = jnp.linalg.norm(model(a) - model(b), axis=-1)  # origin: singular_derivative
    return distance.mean()


@nnx.jit
def train_step(model, optimizer, a, b):
    loss, grads = nnx.value_and_grad(loss_fn)(model, a, b)
    optimizer.update(model, grads)
    return loss


rng = np.random.default_rng(0)
for step in range(8):
    a, b = rng.normal(size=(2, 4, 3)).astype("float32")
    if step == 3:
        b[1] = a[1]
    loss = train_step(model, optimizer, a, b)
    if step % 2:
        print(step, float(loss))
