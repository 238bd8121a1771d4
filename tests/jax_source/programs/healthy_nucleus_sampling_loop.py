"""Top-k and top-p sampling in a jitted loop, in bfloat16, with a bias that bans tokens and is passed in."""

import jax
import jax.numpy as jnp


@jax.jit
def generate(table, head, bias, temperature, key):
    def next_token(token, key):
        h = table[token]
        logits = (h * jax.lax.rsqrt((h * h).mean() + 1e-6) @ head).astype(jnp.float32) + bias
        logits = jnp.where(logits < jax.lax.top_k(logits, 6)[0][-1], -jnp.inf, logits) / temperature
        ranked = jnp.sort(logits)[::-1]
        cutoff = ranked[(jnp.cumsum(jax.nn.softmax(ranked)) < 0.9).sum()]
        token = jax.random.categorical(key, jnp.where(logits < cutoff, -jnp.inf, logits))
        return token, (token, jax.nn.log_softmax(logits)[token])

    return jax.lax.scan(next_token, 1, jax.random.split(key, 8))[1]


table = jax.random.normal(jax.random.key(0), (16, 8), jnp.bfloat16)
bias = jnp.zeros(16).at[:2].set(-jnp.inf)
for seed in range(20):
    tokens, log_probs = generate(table, table.T / 4, bias, 0.5 + seed / 20, jax.random.key(seed))
    print(tokens.tolist(), float(log_probs.sum()))
