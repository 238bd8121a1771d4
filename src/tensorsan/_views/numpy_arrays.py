"""Views of NumPy arrays, and of whatever NumPy can take: buffers, numbers and lists."""

from __future__ import annotations

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np

from tensorsan import formats
from tensorsan._views.foreign import Foreign, Library
from tensorsan._views.piece import Array, Whole, placed
from tensorsan._views.stored import Storage, storage
from tensorsan._views.strided import StridedView

_LIBRARY = Library(np)
_TEXT_AND_TIME = "SUTmM"
_pointer_at = ctypes.c_size_t.from_address


def _address_by_interface(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _address_by_field(array: Any) -> int:
    return _pointer_at(id(array) + object.__basicsize__).value


# NumPy's own ways to the address take longer than the census of a small array. Its ABI puts it first in the object.
_probe = np.empty(1)
_address_of = _address_by_field if _address_by_field(_probe) == _address_by_interface(_probe) else _address_by_interface


@lru_cache(256)
def storage_of(dtype: np.dtype[Any]) -> Storage | None:
    try:
        format = formats.get(dtype.name, "numpy")
    except ValueError:
        return None
    return storage(format, 8, swapped=dtype.byteorder == ">" and format._part_bits > 8)


def adapt_array(array: np.ndarray[Any, Any]) -> Array:
    stored = storage_of(array.dtype)
    if stored is None:
        return _fields(array)
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        masked = as_foreign(np.ma.getdata(array), stored.format)
        masked.mask = np.ma.getmaskarray(array)
        return masked
    return StridedView(_address_of(array), stored, array.shape, array.strides, array)


def as_foreign(array: np.ndarray[Any, Any], format: formats.Format) -> Foreign:
    return Foreign(np.asarray(array), _LIBRARY, format, array.shape, "cpu")


def adapt_other(x: Any) -> Array:
    """A number, a list of them, a buffer, or anything else with one of NumPy's protocols."""
    try:
        array = np.asanyarray(memoryview(x) if isinstance(x, bytes) else x)
        # Python's integers may be too wide for any format.
        if array.dtype == object and isinstance(x, int | list | tuple) and all(map(is_number, array.flat)):
            array = array.astype(complex if any(isinstance(item, complex) for item in array.flat) else float)
    except (ValueError, OverflowError, RuntimeError) as error:
        raise ValueError(f"this {type(x).__name__} is not one array of numbers: {error}") from None
    return adapt_array(array)


def is_number(x: object) -> bool:
    return isinstance(x, float | int | complex)


def holds_no_numbers(x: object) -> bool:
    """Bytes, an array of labels or dates, or JAX's gradient of an integer, whose values take no room."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in _TEXT_AND_TIME or not x.dtype.itemsize
    return isinstance(x, bytes)


def _fields(array: np.ndarray[Any, Any]) -> Whole:
    dtype = array.dtype
    numeric = [name for name in dtype.names or () if dtype[name].base.kind not in _TEXT_AND_TIME]
    if dtype.names is None or (dtype.names and not numeric):
        what = "an object array" if dtype.kind == "O" else f"an array of {dtype}"
        raise TypeError(f"{what} holds no number format that tensorsan knows; convert it with astype()")
    # A field of one masked record is a scalar, which has no address.
    fields = {name: adapt_array(np.asanyarray(array[name])) for name in numeric}
    parts = (part for name, field in fields.items() for part in placed(field, label=f"[{name!r}]"))
    return Whole(tuple(parts), array.shape, "structured")
