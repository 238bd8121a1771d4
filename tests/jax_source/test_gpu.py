"""The same answers on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorsan as ts
from jax_source.programs import FAULTS, table

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_the_gpu():
    with jax.default_device(jax.devices("gpu")[0]):
        yield


@pytest.mark.parametrize("name", FAULTS)
def test_the_origin(name):
    function, args = FAULTS[name].build()
    (finding,) = ts.locate(function, jax.device_put(args)).findings
    assert (finding.origin.line, finding.cause) == (FAULTS[name].line, FAULTS[name].cause)


def test_a_guard_gives_a_donated_array_back():
    step = ts.guard(on_fault="skip")(jax.jit(lambda w, x: w + jnp.log(x), donate_argnums=0))
    weights = step(jnp.zeros((4, 4)), np.ones((4, 4), np.float32))
    assert step(weights, table()) is None
    assert weights.devices().pop().platform == "gpu"
    np.testing.assert_array_equal(weights, 0)


def test_a_check_under_jit():
    jax.jit(lambda x: ts.check(jnp.log(x)))(table())
    with pytest.raises(ts.NumericsError, match="9 NaN"):
        ts.flush()
