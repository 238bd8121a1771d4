"""PyTorch loads the data and JAX trains. A batch with no labelled sample divides 0 by 0."""

import jax
import jax.numpy as jnp
import optax
import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
labelled = torch.ones(16)
labelled[8:12] = 0
loader = DataLoader(TensorDataset(torch.randn(16, 3), torch.randn(16), labelled), batch_size=4)


def loss_fn(w, x, y, labelled):
    errors = (x @ w - y) ** 2 * labelled
    return errors.sum() / labelled.sum()  # origin: division_by_zero


@jax.jit
def step(w, opt_state, *batch):
    loss, grads = jax.value_and_grad(loss_fn)(w, *batch)
    updates, opt_state = optimizer.update(grads, opt_state)
    return optax.apply_updates(w, updates), opt_state, loss


w, optimizer = jnp.zeros(3), optax.sgd(0.1)
opt_state = optimizer.init(w)
for batch in loader:
    w, opt_state, loss = step(w, opt_state, *(tensor.numpy() for tensor in batch))
    if jnp.isnan(loss):
        raise RuntimeError("the loss is NaN")
