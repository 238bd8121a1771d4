"""The formats of NumPy arrays, and the distances between them."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorsan import formats
from tensorsan._trace.results import Array


@functools.cache
def format_of(dtype: np.dtype[Any]) -> formats.Format | None:
    """None unless it is a floating-point format."""
    try:
        format = formats.get(dtype.name, "numpy")
    except ValueError:
        return None
    return format if format.is_float else None


def epsilon_of(dtype: np.dtype[Any]) -> float:
    format = format_of(dtype)
    return format.eps if format else 0.0


@functools.cache
def at_least(dtype: np.dtype[Any], wide: np.dtype[Any]) -> np.dtype[Any]:
    """The format of a value's shadow."""
    if epsilon_of(dtype) <= epsilon_of(wide):
        return dtype
    return np.result_type(wide, np.complex64) if dtype.kind == "c" else wide


def numbers_of(value: Any) -> Array:
    """What can be sketched of a value. Strings become checksums, and a dict its values."""
    array = np.asarray(list(value.values()) if isinstance(value, dict) else value)
    if array.dtype.kind in "OSU":
        return np.array([zlib.crc32(str(each).encode()) for each in array.flat], np.int64).reshape(array.shape)
    if array.dtype.kind == "V" and (format := formats.get(array.dtype.name, "numpy")).bits < 8:
        return array.astype(np.float32 if format.is_float else np.int8)
    return array


def in_float64(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def distance(array: Array, reference: Array) -> float:
    """Relative to the reference. Inf if only one of them is finite somewhere."""
    array, reference = in_float64(array), in_float64(reference)
    finite = np.isfinite(reference)
    if (finite != np.isfinite(array)).any():
        return math.inf
    error, norm = (float(np.linalg.norm(each)) for each in (array[finite] - reference[finite], reference[finite]))
    return error / norm if norm else float(error > 0)


def largest(array: Array) -> float:
    """The largest finite magnitude."""
    magnitudes = np.abs(in_float64(array))
    return float(np.max(magnitudes, initial=0, where=np.isfinite(magnitudes)))


def contents(array: Array) -> Hashable:
    """Equal for an array and a copy of it, and for one number and the Python number that it gives."""
    if array.size == 1:
        return repr(complex(in_float64(array).item()))
    return array.shape, array.dtype, zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
