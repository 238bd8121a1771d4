"""Makes a primitive of each cast to a narrow format that JAX would leave to NumPy, where no shadow sees it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import primitives

from tensorsan._frontends.host_results.arrays import epsilon_of
from tensorsan._frontends.jax import private

_FLOAT32 = np.dtype(np.float32)


def cast_in_sight(compiles: bool, convert: Callable[..., Any], operand: Any, *args: Any, **kwargs: Any) -> Any:
    """For `private_trace.wrapping_casts`. Code that will be compiled is left as it is, since XLA may skip a cast."""
    if compiles and private.is_tracing():
        return convert(operand, *args, **kwargs)
    dtype = args[0] if args else kwargs.get("new_dtype")
    if isinstance(dtype, np.dtype) and epsilon_of(dtype) > epsilon_of(_FLOAT32) and not isinstance(operand, jax.Array):
        given = _in_float32(private.uncast(operand, sys._getframe(1)), dtype)
        if given is not None and given.size == np.size(operand):
            staged = given.reshape(np.shape(operand))
            operand = primitives.convert_element_type_p.bind(staged, new_dtype=dtype, weak_type=False, sharding=None)
    return convert(operand, *args, **kwargs)


def _in_float32(given: Any, narrow: np.dtype[Any]) -> Any:
    """None if the cast loses nothing. Where rounding twice would change the result, it has the rounded number."""
    if not isinstance(given, np.ndarray | np.generic | int | float | list | tuple):
        return None
    with np.errstate(all="ignore"):
        array = np.asarray(given)
        if array.dtype.kind not in "fiu":
            return None
        staged, rounded = array.astype(_FLOAT32), array.astype(narrow).astype(_FLOAT32)
        return None if (staged == rounded).all() else np.where(staged.astype(narrow) == rounded, staged, rounded)
