"""Knows the arrays that the program holds, and records those that no primitive made."""

from __future__ import annotations

import math
import os
from typing import Any

import jax
import numpy as np

from tensorsan._frontends.host_results.arrays import at_least, format_of
from tensorsan._frontends.host_results.recorder import At, HostRecorder
from tensorsan._frontends.host_results.values import KnownArrays, Operand, Shadowed
from tensorsan._frontends.jax.arrays import ArrayRegistry, ArrayState, TrackedArray, dtype_of
from tensorsan._frontends.jax.call_sites import JAX, JaxPlace
from tensorsan._frontends.jax.results.weights import WeightNames
from tensorsan._trace.results import Array

_ACTIVATIONS = os.path.join(JAX, "_src", "nn")
_OF_ACTIVATIONS = math.sqrt(0.5), math.sqrt(2 / math.pi)


class Operands:
    def __init__(self, host: HostRecorder) -> None:
        self._host = host
        self.registry = ArrayRegistry()
        self._numpy = KnownArrays()
        self.names = WeightNames()

    def track(self, array: Any) -> TrackedArray:
        if state := self.registry.get(array):
            return TrackedArray(array, state)
        if isinstance(array, jax.Array | jax.Ref):
            self.registry.put(tracked := TrackedArray(array, ArrayState()))
            return tracked
        if not np.ndim(array) and dtype_of(array) not in (None, jax.dtypes.float0):
            return TrackedArray(array, ArrayState(constant=np.asarray(array).item()))
        return TrackedArray(array, ArrayState())

    def of(self, tracked: TrackedArray, at: At) -> Operand:
        """`at` is where it is used, which for an input is recorded the first time."""
        array, state = tracked
        real = to_host(array)
        if state.known is None:
            if real is None or state.constant is not None:
                state.known = self._literal(_unrounded(state.constant, real, at), real)
            else:
                state.known = self._numpy.get(array) or self._input(array, real, at)
        return Operand(real, state.known)

    def _input(self, array: Any, real: Array, at: At) -> Shadowed:
        is_named = format_of(real.dtype) and self._host.writer.records_results
        known = self._host.add_input("input", real, at, self.names.of(array) if is_named else None)
        self._numpy.put(array, known)
        return known

    def _literal(self, number: complex | None, real: Array | None) -> Shadowed:
        """The shadow keeps the digits of a Python number that JAX rounds away."""
        wide = self._host.wide
        if wide is None or real is None or not format_of(real.dtype):
            return Shadowed()
        shadow = np.asarray(number, at_least(real.dtype, wide))
        lanes = self._host.writer.recording.lanes
        return Shadowed(shadows=(shadow,) * (1 + len(lanes)) if shadow != real and np.isfinite(real) else ())


def _unrounded(number: complex | None, real: Array | None, at: At) -> complex | None:
    """`jax.nn` rounds its constants with NumPy, so no primitive shows what they were."""
    place = at[0]
    if real is None or not format_of(real.dtype) or not isinstance(place, JaxPlace):
        return number
    if not any(code.co_filename.startswith(_ACTIVATIONS) for code, _ in place.stack):
        return number
    return next((each for each in _OF_ACTIVATIONS if np.asarray(each, real.dtype) == real), number)


def to_host(array: Any) -> Array | None:
    """The values as JAX computes with them. None for what has none, such as a token."""
    if isinstance(array, jax.Ref):
        return np.array(array[...])
    dtype = getattr(jax.typeof(array), "dtype", None)
    if dtype is None or dtype == jax.dtypes.float0:
        return None
    if jax.numpy.issubdtype(dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(array))
    return np.asarray(array, dtype)
