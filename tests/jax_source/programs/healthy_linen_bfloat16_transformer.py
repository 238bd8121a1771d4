"""A Linen transformer in bfloat16, with RMSNorm, causal and padding masks, dropout, clipping and AdamW."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        mask = nn.combine_masks(nn.make_causal_mask(tokens), nn.make_attention_mask(tokens > 0, tokens > 0))
        h = nn.Embed(16, 8, dtype=jnp.bfloat16)(tokens)
        for _ in range(2):
            h += nn.SelfAttention(2, dtype=jnp.bfloat16)(nn.RMSNorm(dtype=jnp.bfloat16)(h), mask=mask)
            gate = nn.Dense(8, dtype=jnp.bfloat16)(nn.LayerNorm(dtype=jnp.bfloat16)(h))
            h += nn.Dropout(0.1, deterministic=False)(gate / (1 + jnp.exp(-gate)))
        return nn.Dense(16)(h)


@jax.jit
def train_step(state, tokens, key):
    def loss_fn(params):
        logits = state.apply_fn(params, tokens[:, :-1], rngs={"dropout": key})
        labels = tokens[:, 1:]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return (losses * (labels > 0)).sum() / (labels > 0).sum(), (logits.argmax(-1) == labels).mean()

    (loss, accuracy), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads), loss, accuracy


model, key = Transformer(), jax.random.key(0)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.01, 20)))
params = jax.jit(model.init)(key, jnp.ones((2, 6), int))
state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)
for step in range(20):
    key = jax.random.fold_in(key, step)
    tokens = jax.random.randint(key, (2, 7), 1, 16) * (jnp.arange(7) < 3 + step % 5)
    state, loss, accuracy = train_step(state, tokens, key)
    print(float(loss), float(accuracy))
