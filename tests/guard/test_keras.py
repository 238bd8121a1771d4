"""Keras 3 on JAX. A process has one backend, so sweep_keras.py has the others, and more cases."""

import numpy as np
import pytest

import tensorsan as ts
from tensorsan.integrations import guard_trainer


def test_a_bad_batch_is_skipped_or_raised_and_leaves_the_model_as_it_was(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones", use_bias=False)])
    model.compile(keras.optimizers.SGD(0.25), "mse")
    x, y = np.float32([[np.nan, 1], [1, 1]]), np.float32([0, 1])
    options = {"batch_size": 1, "shuffle": False, "verbose": 0}
    assert guard_trainer(model, on_fault="skip").fit(x, y, **options).history == {"loss": [1]}
    with pytest.raises(ts.NumericsError, match=r"(?s)step 1.*bad_input"):
        guard_trainer(model).fit(x, y, **options)
    assert model.get_weights()[0].tolist() == [[0.5], [0.5]]


def test_an_op_of_keras_is_blamed_on_the_line_that_calls_it(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    import keras

    with ts.trace(on_fault="record") as trace:
        print(keras.ops.log(np.float32([1, -1])))
    (finding,) = trace.report.findings
    assert finding.origin.file == __file__ and "test_keras.py" in finding.entry
