"""Programs full of harmless non-finite values are clean, and give the results that they give unwatched."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import tensorsan as ts
from jax_source.programs import CAUSAL, table

STRICT = CAUSAL & ~CAUSAL.T


def masked(x, mask=CAUSAL):
    return jnp.where(mask, x, -jnp.inf)


def safe_root(x):
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1.0)), 0.0)


def viterbi(x):
    def step(scores, row):
        scores = (scores[:, None] + masked(x)).max(axis=0) + row
        return scores, scores

    return lax.scan(step, masked(x)[0], x, reverse=True)[1]


def loops_of_uneven_length(x):
    shrink = jax.vmap(lambda v: lax.while_loop(lambda a: a > 0.1, jnp.log, v))
    return x * shrink(9 * jnp.abs(lax.stop_gradient(x[0])))


HEALTHY = {
    "masked attention": lambda x: nn.softmax(masked(x @ x.T)) @ x,
    "empty rows by where=": lambda x: nn.softmax(x, where=STRICT),
    "logsumexp": lambda x: nn.logsumexp(masked(x), axis=1),
    "logsumexp of empty rows": lambda x: nn.logsumexp(x, axis=1, where=STRICT),
    "logaddexp": lambda x: jnp.logaddexp(masked(x), x),
    "safe where": safe_root,
    "NaN as a mark": lambda x: jnp.nanmean(jnp.where(CAUSAL, x, jnp.nan), axis=1),
    "nan_to_num": lambda x: x * jnp.nan_to_num(jnp.sqrt(lax.stop_gradient(x))),
    "saturated gates": lambda x: nn.softplus(100 * x) + nn.elu(100 * x),
    "choices among masked": lambda x: lax.top_k(masked(x), 1)[0] + masked(x).argmax(axis=1),
    "viterbi": viterbi,
    "uneven loops": loops_of_uneven_length,
    "an empty scan": lambda x: lax.scan(lambda carry, row: (carry, row), x, x[:0])[0],
    "a branch not taken": lambda x: lax.switch(1, [jnp.log, jnp.tanh], x),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_clean_and_unchanged(name):
    def both(x):
        return HEALTHY[name](x), jax.grad(lambda x: jnp.tanh(HEALTHY[name](x)).sum())(x)

    jitted, watched = jax.jit(both), []
    report = ts.locate(lambda x: watched.extend(jitted(x)) or watched, (table(),))
    assert (report.verdict, report.warnings) == ("clean", ())
    for got, expected in zip(watched, jitted(table()), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, equal_nan=False)


def test_a_loss_scaler_may_skip_a_step_but_not_take_it():
    @jax.jit
    def step(weights, x, careful):
        scaled = jax.grad(lambda w: (w.astype(jnp.float16) * x).sum().astype(jnp.float32) * 2.0**15)(weights)
        finite = jnp.isfinite(scaled).all()
        return jnp.where(finite | ~careful, weights - scaled / 2.0**15, weights), finite

    x = (10 * table()).astype(np.float16)
    assert ts.locate(step, (table(), x, True)).verdict == "clean"
    assert ts.locate(step, (table(), x, False)).findings[0].cause == "overflow"
