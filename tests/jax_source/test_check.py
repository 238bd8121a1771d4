"""`ts.check` of tracers."""

import contextlib
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorsan as ts
from jax_source.programs import table


@pytest.fixture(autouse=True)
def nothing_is_left_over():
    yield
    with contextlib.suppress(ts.NumericsError):
        ts.flush()


def logs(x):
    ts.check({"logs": jnp.log(x), "labels": x.astype(int), "known": np.ones(1)}, "layer")
    return x.sum()


TRANSFORMED = {
    "alone": logs,
    "grad": jax.grad(logs),
    "vmap": jax.vmap(logs, in_axes=1),
    "remat": jax.grad(jax.checkpoint(logs)),
    "scan": jax.grad(lambda x: jax.lax.scan(lambda c, row: (c + logs(row), None), 0.0, x)[0]),
    "while": lambda x: jax.lax.while_loop(lambda i: i < 1, lambda i: i + 1 + 0 * logs(x), 0.0),
    "cond": lambda x: jax.lax.cond(x[0, 0] > 0, logs, jnp.sum, x),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_under_jit_it_is_judged_at_the_flush(name):
    function = jax.jit(TRANSFORMED[name])
    function(np.abs(table()))
    ts.flush()
    function(table())
    with pytest.raises(ts.NumericsError, match=r"layer\['logs'\] in logs \(.*test_check\.py:\d+\): \d NaN"):
        ts.flush()


@pytest.mark.parametrize("name", ["grad", "vmap"])
def test_without_jit_it_raises_at_once(name):
    with pytest.raises(ts.NumericsError, match="9 NaN in 16 values"):
        TRANSFORMED[name](jnp.asarray(table()))


def test_it_changes_no_gradient():
    gradient = jax.jit(jax.grad(lambda x: (ts.check(x) * x).sum()))(table())
    np.testing.assert_array_equal(gradient, 2 * table())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "complex64"])
def test_formats_and_a_sum_that_overflows(dtype):
    check = jax.jit(ts.check)
    check(np.full(8, jnp.finfo(dtype).max, dtype))
    ts.flush()
    check(np.array([np.nan] + [1] * 7, dtype))
    with pytest.raises(ts.NumericsError, match="1 NaN"):
        ts.flush()


def test_modes(caplog):
    assert not jax.make_jaxpr(lambda x: ts.check(x, mode="off"))(1.0).eqns
    with caplog.at_level(logging.INFO, "tensorsan"):
        jax.jit(lambda x: ts.check(x, mode="info"))(table())
        ts.flush()
    assert "16 finite" in caplog.text


def test_checked():
    jax.jit(ts.checked(lambda x: jnp.log(x)))(table())
    with pytest.raises(ts.NumericsError, match="output <result>"):
        ts.flush()
