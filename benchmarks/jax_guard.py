"""The cost of guarding a jitted JAX training step, beside the plain step and JAX's own checks, interleaved.

python benchmarks/jax_guard.py            # sizes for a CPU
python benchmarks/jax_guard.py --large    # sizes for a GPU
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
from jax.experimental import checkify

import tensorsan as ts

# layers, width, sequences, length
SIZES = {"small": (2, 64, 8, 32), "medium": (2, 256, 8, 128)}
LARGE_SIZES = {"medium": (2, 256, 8, 128), "large": (2, 1024, 16, 1024)}
VOCABULARY = 1024


def initial_state(layers, width):
    keys = iter(jax.random.split(jax.random.key(0), 4 * layers + 1))
    shapes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    blocks = [{n: 0.02 * jax.random.normal(next(keys), shape) for n, shape in shapes.items()} for _ in range(layers)]
    params = {"embedding": 0.02 * jax.random.normal(next(keys), (VOCABULARY, width)), "blocks": blocks}
    return params, jax.tree.map(jnp.zeros_like, params), jax.tree.map(jnp.zeros_like, params)


def loss_of(params, tokens):
    x = params["embedding"][tokens]
    causal = jnp.tril(jnp.ones((tokens.shape[1],) * 2, bool))
    for block in params["blocks"]:
        q, k, v = jnp.split((jax.nn.standardize(x) @ block["qkv"]).reshape(*tokens.shape, -1, 96), 3, axis=-1)
        scores = jnp.where(causal, jnp.einsum("bqhd,bkhd->bhqk", q, k) / 32**0.5, -jnp.inf)
        x += jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape) @ block["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    log_probabilities = jax.nn.log_softmax(x[:, :-1] @ params["embedding"].T)
    return -(log_probabilities * jax.nn.one_hot(tokens[:, 1:], VOCABULARY)).sum(axis=-1).mean()


def step(state, tokens):
    params, means, squares = state
    loss, gradients = jax.value_and_grad(loss_of)(params, tokens)
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, squares, gradients)
    params = jax.tree.map(lambda p, m, s: p - 1e-4 * m / (jnp.sqrt(s) + 1e-8), params, means, squares)
    return (params, means, squares), loss


def contenders():
    plain, donating = jax.jit(step), jax.jit(step, donate_argnums=0)
    all_finite = jax.jit(lambda tree: jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all())
    checkified = jax.jit(checkify.checkify(step, checkify.nan_checks))
    debugged = jax.jit(lambda state, tokens: step(state, tokens))

    def by_hand(state, tokens):
        result = plain(state, tokens)
        assert all_finite(result)
        return result

    def with_debug_nans(state, tokens):
        with jax.debug_nans(True):
            return debugged(state, tokens)

    def with_checkify(state, tokens):
        error, result = checkified(state, tokens)
        error.throw()
        return result

    return {
        "plain": plain,
        "ts.guard": ts.guard()(plain),
        "plain, donating": donating,
        "ts.guard, donating": ts.guard()(donating),
        "ts.check under jit": jax.jit(lambda state, tokens: ts.check(step(state, tokens))),
        "isfinite by hand": by_hand,
        "jax_debug_nans": with_debug_nans,
        "checkify": with_checkify,
    }


def seconds_per_step(run, state, tokens, steps, clock=time.perf_counter):
    state = jax.block_until_ready(jax.tree.map(jnp.copy, state))
    start = clock()
    for _ in range(steps):
        state, _ = run(state, tokens)
    jax.block_until_ready(state)
    return (clock() - start) / steps


def measure(name, layers, width, sequences, length, rounds, clock):
    state = initial_state(layers, width)
    tokens = jax.random.randint(jax.random.key(1), (sequences, length), 0, VOCABULARY)
    runs = contenders()
    for run in runs.values():
        seconds_per_step(run, state, tokens, 2)
    steps = max(2, round(0.2 / seconds_per_step(runs["plain"], state, tokens, 2)))
    times = [
        {label: seconds_per_step(run, state, tokens, steps, clock) for label, run in runs.items()}
        for _ in range(rounds)
    ]
    ts.flush()
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    print(f"\n{name}: {layers} layers of width {width}, {sequences}x{length} tokens, {size / 2**20:.0f} MiB of state")
    for label in runs:
        base = "plain, donating" if "donating" in label else "plain"
        ratio = statistics.median(each[label] / each[base] for each in times)
        print(f"  {label:22}{1000 * statistics.median(each[label] for each in times):9.2f} ms{ratio:8.3f}x")
    for label in ("ts.locate, first call", "ts.locate, again"):
        start = clock()
        assert ts.locate(runs["plain"], (state, tokens)).verdict == "clean"
        print(f"  {label:22}{1000 * (clock() - start):9.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a machine that is busy")
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name, size in (LARGE_SIZES if options.large else SIZES).items():
        measure(name, *size, options.rounds, time.process_time if options.cpu_time else time.perf_counter)
