"""Advice is given in JAX's own terms, and cures."""

import re

import jax
import jax.numpy as jnp
import pytest

import tensorsan as ts


def finding_of(function, x):
    return ts.locate(function, (x,)).findings[0]


def test_the_floor_of_a_divisor_survives_in_float16():
    x = jnp.array([[1, 2], [0, 0]], jnp.float16)
    finding = finding_of(lambda x: x / x.max(1, keepdims=True), x)
    assert finding.explanation == "The divisor is 0 in row 1, and so is the numerator."
    floored = eval(re.search(r"jnp.maximum\(.*?\)", finding.fix)[0], {"jnp": jnp, "x": x.max(1, keepdims=True)})
    assert (x / floored).tolist() == [[0.5, 1], [0, 0]]


@pytest.mark.parametrize(
    ("function", "numbers", "form"),
    [
        (lambda x: jnp.log(1 + jnp.exp(x)), [0.0, 200.0], "jax.nn.softplus"),
        (lambda x: jnp.log(jnp.exp(x).sum()), [0.0, 200.0], "jax.nn.logsumexp"),
        (lambda x: jnp.log(jax.nn.softmax(x)), [0.0, 1.0, -200.0], "jax.nn.log_softmax"),
    ],
)
def test_the_stable_form_is_named(function, numbers, form):
    assert form in finding_of(function, jnp.array(numbers)).fix
