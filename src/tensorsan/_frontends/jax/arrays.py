"""What the frontend knows of each array: its value once it has been counted, or how to account for it until then."""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from typing import Any, NamedTuple

import jax
import numpy as np

from tensorsan import formats
from tensorsan._census import census
from tensorsan._census.result import as_counts
from tensorsan._frontends.host_results.values import Shadowed
from tensorsan._frontends.jax.call_sites import JaxPlace
from tensorsan._trace.values import DATA, MASKS, NUMBERS, Value
from tensorsan.formats import Format

HOST_TYPES = np.ndarray, np.generic, int, float, complex
"""What JAX takes for an array, besides its own."""


@dataclasses.dataclass(slots=True, eq=False)
class ArrayState:
    value: Value | None = None
    """None until an op uses it, for an array that came from outside and for a constant."""
    constant: complex | None = None
    """The number that the program wrote, if the array holds nothing else. A cast may have rounded it since."""
    written_at: JaxPlace | None = None
    layers: list[ArrayState] | None = None
    """For what a scan stacked, if it is not finite: the state of each iteration's part."""
    learned: bool = False
    """Whether it comes from a model: from a layer, or from a function that is differentiated."""
    gradient: bool = False
    """Whether it comes from a backward pass."""
    single: bool = False
    """Whether it is one number, which may have been broadcast."""
    known: Shadowed | None = None
    """In a comparison, it stands in for `value`."""
    basis: int | None = None
    """For the finite result of a call that was not replayed: the basis that its value will have."""
    used: bool = False
    """In a program that is watched as a whole: whether a later call has taken it."""


class TrackedArray(NamedTuple):
    array: Any
    state: ArrayState


class ArrayRegistry:
    """The states of the arrays that the program's own Python code holds. It keeps none of them alive."""

    def __init__(self) -> None:
        self._states: dict[int, tuple[weakref.ref[Any], ArrayState]] = {}

    def __len__(self) -> int:
        return len(self._states)

    def drop(self, array: Any) -> None:
        self._states.pop(id(array), None)

    def get(self, array: Any) -> ArrayState | None:
        entry = self._states.get(id(array))
        return entry[1] if entry else None

    def put(self, tracked: TrackedArray) -> Any:
        if isinstance(tracked.array, jax.Array | jax.Ref):
            key, states = id(tracked.array), self._states
            states[key] = weakref.ref(tracked.array, lambda _: states.pop(key, None)), tracked.state
        return tracked.array

    def non_finite(self, *, unused: bool = False) -> list[Value]:
        """The values of those that are alive and hold a NaN or an Inf."""
        states = (state for _, state in list(self._states.values()) if not (unused and state.used))
        return [state.value for state in states if state.value and not state.value.finite]


def literal(number: Any, site: JaxPlace) -> TrackedArray:
    if np.ndim(number) or dtype_of(number) == jax.dtypes.float0:
        return TrackedArray(number, ArrayState())
    return TrackedArray(number, ArrayState(constant=np.asarray(number).item(), written_at=site))


def dtype_of(array: Any) -> Any:
    return array.dtype if hasattr(array, "dtype") else getattr(jax.typeof(array), "dtype", None)


@functools.cache
def format_of(dtype: Any) -> Format | None:
    """None for integers, booleans, keys and tokens."""
    return formats.get(dtype) if dtype is not None and jax.numpy.issubdtype(dtype, np.inexact) else None


def widened(dtype: Any) -> Any:
    return np.dtype(np.complex128 if np.dtype(dtype).kind == "c" else np.float64) if format_of(dtype) else dtype


def value_of(array: Any, basis: int = DATA, place: JaxPlace | None = None) -> Value:
    """Count an array, unless it holds integers or booleans."""
    dtype, shape = dtype_of(array), getattr(array, "shape", ())
    format = format_of(dtype)
    if format is None:
        return Value(None, shape, math.prod(shape), basis, place=place)
    if isinstance(array, jax.Ref):
        array = array[...]
    found = census(array if isinstance(array, jax.Array) else np.asarray(array, dtype))
    return Value(format, shape, found.size, basis, as_counts(found, shape), place)


def basis_of(array: Any) -> int:
    """The basis of an array that came from outside. Integers and booleans do not count as data."""
    dtype = dtype_of(array)
    return DATA if format_of(dtype) else MASKS if dtype == np.bool_ else NUMBERS


Likeness = tuple[int, ...]


def likeness(value: Value) -> Likeness:
    """What stays the same when an array with bad values goes through NumPy, which makes another object of it."""
    counts = value.counts
    return value.size, counts.nan, counts.posinf, counts.neginf, counts.first_bad
