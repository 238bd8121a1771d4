"""Keras 3 on JAX, with a cross-entropy of its own that takes the log of a saturated sigmoid."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from keras import ops


def cross_entropy(y, p):
    positive = y * ops.log(p + 1e-7)
    negative = (1 - y) * ops.log(1 - p)  # origin: division_by_zero
    return -ops.mean(positive + negative, axis=-1)


keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(32, 3)).astype("float32")
x[16:] *= 300
y = (x[:, :1] > 0).astype("float32")
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, activation="sigmoid")])
model.compile(optimizer="sgd", loss=cross_entropy)
history = model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
print(history.history["loss"])
