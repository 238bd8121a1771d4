"""Keras 3 on JAX in mixed float16, whose loss scaler skips steps, with early stopping, a save and a prediction."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
y = 5 * x[:, :1]
keras.mixed_precision.set_global_policy("mixed_float16")
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, activation="relu"), keras.layers.Dense(1)])
model.compile(optimizer="adam", loss="mse")
history = model.fit(
    x, y, batch_size=8, epochs=3, shuffle=False, verbose=0, callbacks=[keras.callbacks.EarlyStopping("loss")]
)
model.save_weights("model.weights.h5")
print(history.history["loss"], model.predict(x[:2], verbose=0))
keras.mixed_precision.set_global_policy("float32")
