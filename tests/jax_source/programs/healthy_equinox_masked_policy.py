"""An Equinox policy with illegal actions at -Inf. Each step returns its masked log-probabilities."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax


def loss_fn(policy, states, legal, key):
    logits = jax.vmap(policy)(states)
    log_probs = jax.nn.log_softmax(jnp.where(legal, logits, -jnp.inf) / 0.7)
    actions = jax.random.categorical(key, log_probs)
    rewards = (actions == 0) - 0.1 * states[:, 0]
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-8)
    return -(jnp.take_along_axis(log_probs, actions[:, None], 1)[:, 0] * advantages).mean(), log_probs


@eqx.filter_jit
def step(policy, opt_state, states, legal, key):
    (loss, log_probs), grads = eqx.filter_value_and_grad(loss_fn, has_aux=True)(policy, states, legal, key)
    updates, opt_state = optimizer.update(grads, opt_state)
    return eqx.apply_updates(policy, updates), opt_state, loss, log_probs


layers = eqx.nn.Linear(4, 8, key=jax.random.key(0)), eqx.nn.RMSNorm(8), eqx.nn.Linear(8, 5, key=jax.random.key(1))
policy, optimizer, rng = eqx.nn.Sequential(layers), optax.adam(0.01), np.random.default_rng(0)
opt_state = optimizer.init(eqx.filter(policy, eqx.is_array))
for at in range(20):
    states, legal = rng.normal(size=(8, 4)).astype("float32"), (rng.random((8, 5)) < 0.5) | (np.arange(5) == 0)
    policy, opt_state, loss, log_probs = step(policy, opt_state, states, legal, jax.random.key(at))
    print(float(loss), log_probs[0])
