"""Harm is a finding and handling is a warning. A second run in float64 tells what an overflow has changed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import tensorsan as ts
from jax_source.programs import table


def outcome(function, *args):
    report = ts.locate(function, args)
    assert not report.unchecked
    return [finding.symptom.kind for finding in report.findings] or ("handled" if report.warnings else "ignored")


def root_loss(x):
    return jnp.sqrt(x).sum()


def halve_until_defined(x):
    return lax.while_loop(lambda step: ~(jnp.log(5 + step * x @ x).sum() < 99), lambda step: step / 2, 8.0)


def accept_or_reject(x):
    return jnp.where(jnp.log(x @ x).sum() > -9, x @ x, x)


def keep_the_old_if_undefined(x):
    scale = jnp.log(-abs(x).sum())
    return jnp.where(jnp.isfinite(scale), scale * x, x)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: bool(jnp.isnan(jnp.log(x)).any()),
        lambda x: jnp.isfinite(jnp.log(x)).all(),
        lambda x: lax.cond(jnp.log(x).sum() > 0, lambda: 1, lambda: 2),
        lambda x: lax.cond(jnp.isnan(jnp.log(x)).any(), lambda: 1, lambda: 2),
        lambda x: jnp.where(jnp.log(x) > 0, x, 0),
        halve_until_defined,
        accept_or_reject,
        keep_the_old_if_undefined,
    ],
)
def test_a_value_that_is_tested_or_turned_away_is_one_warning(program):
    report = ts.locate(program, (table(),))
    (warning,) = report.warnings
    assert (report.verdict, warning.file, warning.what[:12]) == ("clean", __file__, "NaN from log")


def test_a_test_that_ends_the_call_is_harm_and_an_error_after_a_retry_is_passed_on():
    def program(batches):
        for x in batches:
            if not jnp.isfinite(jnp.log(x)).all():
                raise ValueError("diverged")

    assert ts.locate(program, ([table()],)).findings[0].symptom.kind == "test"

    def search(steps):
        for step in steps:
            if jnp.log(jnp.float32(step)) < 1:
                raise KeyError("later")

    with pytest.raises(KeyError):
        ts.locate(search, ([-1.0, 1.0],))


def by_optax(transformation):
    def step(x):
        updates, state = transformation.update(jax.grad(root_loss)(x), transformation.init(x))
        return optax.apply_updates(x, updates), state

    return step


def skip_by_where(x):
    gradient = jax.grad(root_loss)(x)
    return jnp.where(jnp.isfinite(gradient).all(), x - gradient, x)


def skip_by_cond(x):
    loss, gradient = jax.value_and_grad(root_loss)(x)
    return lax.cond(jnp.isnan(loss), lambda: x, lambda: x - gradient)


@pytest.mark.parametrize("step", [skip_by_where, skip_by_cond, by_optax(optax.apply_if_finite(optax.sgd(0.1), 3))])
def test_a_test_that_costs_a_step_is_harm(step):
    assert outcome(jax.jit(step), table()) == ["test"]
    assert outcome(jax.jit(step), abs(table())) == "ignored"


def test_a_line_search_that_backs_off_costs_no_step():
    search = optax.chain(optax.sgd(50.0), optax.scale_by_backtracking_linesearch(20, store_grad=True))

    def loss(x):
        return (x - jnp.log(x)).sum()

    def step(x):
        value, gradient = jax.value_and_grad(loss)(x)
        return x + search.update(gradient, search.init(x), x, value=value, grad=gradient, value_fn=loss)[0]

    assert ts.locate(step, (2 + abs(table()),)).verdict == "clean"


def test_a_comparison_of_a_model_s_output_is_harm():
    x = abs(table())
    x[1, 2] = -1
    assert outcome(lambda x, w: jnp.log(x) @ w > 0, x, table(1)) == ["choice"]
    assert outcome(lambda x: jnp.log(x).sum(axis=1) > 0, x) == "handled"


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
def test_scrubbing_is_harm_if_nothing_is_left(wrap):
    scrub = wrap(lambda x: jnp.nan_to_num(jnp.log(x), neginf=0.0))
    assert outcome(scrub, table()) == "ignored"
    assert outcome(scrub, -abs(table())) == outcome(scrub, np.minimum(table(), 0)) == ["scrubbed"]
    assert outcome(wrap(lambda x: jnp.where(jnp.isnan(y := jnp.log(x)).any(), 0, y)), -abs(table())) == ["scrubbed"]
    assert outcome(wrap(by_optax(optax.zero_nans())), table()) == "handled"
    assert outcome(wrap(by_optax(optax.chain(optax.clip_by_global_norm(1.0), optax.zero_nans()))), table()) == [
        "scrubbed"
    ]


def test_logsumexp_scrubs_nothing():
    assert outcome(lambda x: jax.nn.logsumexp(jnp.log(x), axis=1), -abs(table())) == ["read"]


def in_a_scan(squares, width):
    return lax.scan(lambda _, row: (None, jnp.exp(-row / width)), None, squares)[1]


def after_a_scatter(squares, width):
    return jnp.exp(-jnp.zeros_like(squares).at[np.arange(4)].add(squares) / width)


@pytest.mark.parametrize("kernel", [lambda squares, width: jnp.exp(-squares / width), in_a_scan, after_a_scatter])
def test_an_overflow_that_is_levelled_off_is_harm_only_if_the_number_is_wrong(kernel):
    program, x = jax.jit(lambda x, width: kernel(x * x, width)), np.float16(200 * table())
    (finding,) = ts.locate(program, (x, np.float16(60000))).findings
    assert (finding.cause, finding.origin.op) == ("absorbed_overflow", "mul")
    assert outcome(program, x, np.float16(100)) == "ignored"


def test_the_wider_run_tells_the_cause_and_leaves_jax_as_it_was():
    x = np.float16([1, 60000])
    # Both divisors hold a zero, so counts cannot tell why the first Inf was born.
    assert ts.locate(jnp.divide, (x[::-1], np.float16([0.5, 0]))).findings[0].cause == "overflow"
    assert ts.locate(jnp.divide, (x, np.float16([0, 0.5]))).findings[0].cause == "division_by_zero"
    assert not jax.config.jax_enable_x64
    assert jnp.divide(np.ones(2), np.ones(2)).dtype == np.float32


def test_an_index_out_of_bounds_is_told_from_a_nan_that_was_there():
    def pick(x, at):
        return jnp.take(jnp.log(x), np.array([0, 5]))[at]

    assert [ts.locate(pick, (-np.ones(2), at)).findings[0].origin.op for at in (0, 1)] == ["log", "take"]
