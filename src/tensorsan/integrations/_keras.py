"""Guards the training steps of a Keras 3 model, through the guard of its backend."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from tensorsan._errors import TensorsanError
from tensorsan._patching import replace
from tensorsan.integrations._late import LateGuard


def owns(model: object) -> bool:
    return "keras" in sys.modules and hasattr(model, "train_on_batch")


def attach(model: Any, late: LateGuard) -> None:
    """Keras makes its training function anew after each `compile`."""
    keras = sys.modules["keras"]

    backend = keras.backend.backend() if isinstance(model, keras.Model) else "tensorflow"
    if backend not in ("jax", "torch"):
        raise TensorsanError(f"guard_trainer cannot guard Keras on {backend}; set KERAS_BACKEND to jax or torch")
    replace(model, "make_train_function", functools.partial(_make_train_function, model, late, backend))
    model.train_function = None
    if backend == "torch":
        from tensorsan.integrations._keras_torch import guard_saves

        guard_saves(model, late)


def _make_train_function(model: Any, late: LateGuard, backend: str, force: bool = False) -> None:
    if model.train_function is not None and not force:
        return
    guarding: Callable[[Any, Any, LateGuard], Any]
    if backend == "jax":
        from tensorsan.integrations._keras_jax import guarding
    else:
        from tensorsan.integrations._keras_torch import guarding

    type(model).make_train_function(model, force)
    # After a refusal, the next `fit` must not find an unguarded function.
    function, model.train_function = model.train_function, None
    model.train_function = guarding(model, function, late)
