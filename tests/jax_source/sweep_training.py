"""Healthy JAX runs of 500 steps, and runs with a planted fault. They are too slow for every run of the tests."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState

import tensorsan as ts

WORDS = 64


class LanguageModel(linen.Module):
    dtype: str = "float32"
    param_dtype: str = "float32"
    lora: bool = False

    @linen.compact
    def __call__(self, tokens):
        types = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        x = linen.Embed(WORDS, 32, **types)(tokens)
        x += linen.MultiHeadAttention(2, **types)(linen.LayerNorm(**types)(x), mask=linen.make_causal_mask(tokens))
        if self.lora:
            x += linen.Dense(32, kernel_init=linen.initializers.zeros, name="lora_b")(linen.Dense(2, name="lora_a")(x))
        x += linen.Dense(32, **types)(linen.gelu(linen.Dense(64, **types)(linen.LayerNorm(**types)(x))))
        return linen.Dense(WORDS, **types)(x)


class SparseModel(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        rows = tokens * 50 + jnp.roll(tokens, 1, 0) % 50
        return linen.Embed(WORDS * 50, WORDS)(rows)


def text(steps, stride=1, seed=0):
    random = np.random.default_rng(seed)
    moves = np.where(random.random((steps, 8, 9)) < 0.8, stride, random.integers(WORDS, size=(steps, 8, 9)))
    return [(tokens, 1.0) for tokens in (np.cumsum(moves, -1) + random.integers(WORDS, size=(steps, 8, 1))) % WORDS]


def train(model, optimizer, batches, scale=1.0, guard=lambda step: step):
    def step(state, tokens, weight):
        def loss_of(params):
            logits = model.apply(params, tokens[:, :-1]).astype("float32")
            return scale * weight * optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        loss, gradients = jax.value_and_grad(loss_of)(state.params)
        return state.apply_gradients(grads=gradients), loss

    state = TrainState.create(apply_fn=None, params=jax.jit(model.init)(jax.random.key(0), batches[0][0]), tx=optimizer)
    step = guard(jax.jit(step, donate_argnums=0))
    for batch in batches:
        state = (step(state, *batch) or [state])[0]
    return jax.tree.map(np.asarray, state)


def guarded(*args):
    events = []
    state = train(*args, guard=ts.guard(on_fault="skip", callback=events.append))
    return state, [event for event in events if event.report]


def clipped(optimizer):
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


def only_lora(params):
    return jax.tree.map_with_path(lambda path, _: "lora" in jax.tree_util.keystr(path), params)


ADAM, WARM_UP = optax.adamw(3e-3), optax.warmup_cosine_decay_schedule(0, 3e-3, 100, 500)
PURE, HALF = LanguageModel("bfloat16", "bfloat16"), LanguageModel("float16")
HEALTHY = {
    "float32": (LanguageModel(), clipped(ADAM), text(500)),
    "bfloat16 compute": (LanguageModel("bfloat16"), ADAM, text(500)),
    "float16 with a scaled loss": (HALF, optax.apply_if_finite(ADAM, 9), text(500), 1024.0),
    "pure bfloat16": (PURE, ADAM, text(500)),
    "pure bfloat16 with warm-up": (PURE, optax.adamw(WARM_UP), text(500)),
    "LoRA": (LanguageModel(lora=True), optax.partition({True: ADAM, False: optax.set_to_zero()}, only_lora), text(500)),
    "warm-up": (LanguageModel(), clipped(optax.adamw(WARM_UP, b2=0.95)), text(500)),
    "SGD with warm-up": (LanguageModel(), clipped(optax.sgd(WARM_UP)), text(500)),
    "accumulation": (LanguageModel(), optax.MultiSteps(clipped(ADAM), 4).gradient_transformation(), text(500)),
    "a change of data": (LanguageModel(), ADAM, text(250) + text(250, stride=7)),
    "a sparse embedding": (SparseModel(), clipped(ADAM), text(500)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_no_finding_and_the_same_bits(name):
    state, told = guarded(*HEALTHY[name])
    assert not [event.report.findings for event in told if event.report.findings]
    assert "bfloat16" in name or not told
    assert jax.tree.all(jax.tree.map(np.array_equal, state, train(*HEALTHY[name])))


def with_weight(weight):
    return [*text(45), (text(1)[0][0], weight), *text(4, seed=1)]


PLANTED = {
    "update_lost": (PURE, optax.adamw(1e-5), text(50)),
    "gradient_underflow": (HALF, ADAM, text(50), 4e-6),
    "moment_underflow": (LanguageModel("float16", "float16"), optax.adam(1e-3, eps=1e-4), text(50)),
    "absorbed_overflow": (LanguageModel(), clipped(ADAM), with_weight(1e25)),
    "bad_batch": (LanguageModel(), ADAM, with_weight(1e3)),
}


@pytest.mark.parametrize("cause", PLANTED)
def test_a_planted_fault_is_found_within_50_steps(cause):
    _, told = guarded(*PLANTED[cause])
    assert cause in [finding.cause for event in told for finding in event.report.findings]
