"""Trains a guarded Keras model on the backend that KERAS_BACKEND names: keras_program.py FOLDER CASE..."""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import tensorsan as ts
from tensorsan.integrations import guard_trainer

FOLDER, BACKEND = Path(sys.argv[1]), keras.backend.backend()
random = np.random.default_rng(0)
BATCHES = [(random.random((4, 3), "f") + 1, random.random((4, 1), "f")) for _ in range(50)]
POISON, SPIKE = (-BATCHES[0][0], BATCHES[0][1]), (BATCHES[0][0], 1e3 * BATCHES[0][1])


class Log(keras.Layer):
    def call(self, x):
        return keras.ops.log(x)


def build(optimizer=None, **options):
    keras.utils.set_random_seed(0)
    layers = Log(), keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2, seed=1)
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
    model.compile(optimizer or keras.optimizers.Adam(1e-2), "mse", metrics=["mae"], **options)
    return model


def fit(model, batches):
    x, y = map(np.concatenate, zip(*batches, strict=True))
    return model.fit(x, y, batch_size=4, shuffle=False, verbose=0).history


def bits(model):
    return [keras.ops.convert_to_numpy(each).tobytes() for each in (*model.variables, *model.optimizer.variables)]


def skipping():
    plain, events = build(), []
    model = guard_trainer(build(), on_fault="skip", dump=FOLDER, callback=events.append)
    assert fit(model, [POISON, *BATCHES[:45], SPIKE, *BATCHES[45:]]) == fit(plain, BATCHES)
    assert bits(model) == bits(plain)
    told = [(event.kind, event.step, event.report.findings[0].cause) for event in events if event.report]
    assert told == [("fault", 0, "domain_error"), ("spike", 46, "bad_batch")], told
    assert events[0].report.findings[0].origin.line == Log.call.__code__.co_firstlineno + 1
    assert any("update_lost" in event.figures for event in events)
    assert sorted(each.name for each in FOLDER.iterdir()) == ["step-000000", "step-000046"]


def raising():
    model = build()
    fit(model, BATCHES[:2])
    before = bits(guard_trainer(model))
    with pytest.raises(ts.NumericsError, match=r"(?s)step 2.*domain_error"):
        fit(model, [POISON])
    assert bits(model) == before
    assert np.isfinite(model.train_on_batch(*BATCHES[0])).all()
    with keras.saving.custom_object_scope({"Log": Log}):
        np.testing.assert_equal(pickle.loads(pickle.dumps(model)).get_weights(), model.get_weights())


def scaling():
    """The first scales overflow."""
    events = []
    model = build(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**127))
    model.layers[1].kernel.assign(1e-2 * keras.ops.convert_to_numpy(model.layers[1].kernel))
    fit(guard_trainer(model, callback=events.append), BATCHES[:20])
    assert 0 < int(model.optimizer.iterations.value) < 20 and not any(event.report for event in events)


def refusing():
    option = {"steps_per_execution": 2} if BACKEND == "jax" else {"jit_compile": True}
    model = guard_trainer(build(**option))
    for _ in range(2):
        with pytest.raises(ts.TensorsanError, match=next(iter(option))):
            model.make_train_function()


def harming():
    """The last update overflows."""
    model = guard_trainer(build(keras.optimizers.SGD(1e38)))
    checkpoint = keras.callbacks.ModelCheckpoint(FOLDER / "model.weights.h5", save_weights_only=True)
    with pytest.raises(ts.NumericsError):
        model.fit(*SPIKE, verbose=0, callbacks=[checkpoint])
    assert not (FOLDER / "model.weights.h5").exists()


def mixed():
    """With float16, a loss scaler, clipping, accumulation and validation."""
    keras.mixed_precision.set_global_policy("mixed_float16")
    x, y = (np.tile(np.concatenate(each), (5, 1)) for each in zip(*BATCHES, strict=True))
    results, events = [], []
    for guard in lambda model: guard_trainer(model, on_fault="skip", callback=events.append), lambda model: model:
        model = guard(build(keras.optimizers.AdamW(1e-2, global_clipnorm=1.0, gradient_accumulation_steps=2)))
        model.fit(x, y, batch_size=4, epochs=2, shuffle=False, verbose=0, validation_data=BATCHES[0])
        results.append(bits(model))
    keras.mixed_precision.set_global_policy("float32")
    assert results[0] == results[1] and not any(event.report for event in events)


def with_another_optimizer():
    class Own(keras.Sequential):
        def train_step(self, data):
            self(data[0]).sum().backward()
            other.apply([each.value.grad for each in self.trainable_weights], self.trainable_weights)
            return {}

    model, other = Own([keras.Input((3,)), keras.layers.Dense(1)]), keras.optimizers.SGD()
    model.compile()
    with pytest.raises(ts.TensorsanError, match="does not call"):
        fit(guard_trainer(model), BATCHES[:1])


def on_another_backend():
    with pytest.raises(ts.TensorsanError, match="KERAS_BACKEND"):
        guard_trainer(keras.Sequential())


for case in sys.argv[2:]:
    globals()[case]()
