"""Early stopping in the jitted state: the best loss starts at Inf, and a history is padded with NaN and saved."""

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def step(state, x, i):
    loss, grad = jax.value_and_grad(lambda w: ((x @ w - 1) ** 2).mean())(state["w"])
    best = jnp.where(i >= 3, jnp.minimum(state["best"], loss), state["best"])
    return {"w": state["w"] - 0.1 * grad, "best": best, "history": state["history"].at[i].set(loss)}


x = jax.random.normal(jax.random.key(0), (8, 3))
state = {"w": jnp.zeros(3), "best": jnp.array(jnp.inf), "history": jnp.full(10, jnp.nan)}
for i in range(6):
    state = step(state, x, i)
    print(i, float(state["best"]), float(jnp.nanmean(state["history"])))
np.save("history.npy", state["history"])
