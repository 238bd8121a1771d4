"""Sampling from an Equinox model. The logits outside the top k are set to -Inf eagerly, between two jitted calls."""

import equinox as eqx
import jax
import jax.numpy as jnp


class Bigram(eqx.Module):
    embed: eqx.nn.Embedding
    head: eqx.nn.Linear

    def __call__(self, token):
        return self.head(self.embed(token))


key, first, second = jax.random.split(jax.random.key(0), 3)
model = Bigram(eqx.nn.Embedding(8, 4, key=first), eqx.nn.Linear(4, 8, key=second))
forward = eqx.filter_jit(lambda model, token: model(token))
token = jnp.array(1)
for _ in range(10):
    logits = forward(model, token).at[0].set(-jnp.inf)
    logits = jnp.where(logits < jax.lax.top_k(logits, 3)[0][-1], -jnp.inf, logits) / 0.8
    key, subkey = jax.random.split(key)
    token = jax.random.categorical(subkey, logits)
    print(int(token), float(jax.nn.log_softmax(logits)[token]))
