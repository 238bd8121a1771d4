"""Picks the adapter for an object. A framework's is loaded only if the framework already is."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tensorsan._views import cuda_arrays, dlpack, numpy_arrays
from tensorsan._views.piece import Array, Whole
from tensorsan._views.view import OnGpu, View

HasKernel = Callable[[str], bool]
"""Says whether memory on "cpu" or on "cuda" can be read directly. If not, the array's library has to read it."""
Adapter = Callable[[Any, HasKernel], Array]

SHORTCUTS: dict[type, Callable[[Any], OnGpu | None]] = {}
"""By exact type, once its adapter is loaded: a quicker way to the memory of an everyday array on a GPU."""

_NUMPY_PROTOCOLS = ("__array_interface__", "__array_struct__", "__array__")


def adapt(x: object, has_kernel: HasKernel) -> Array:
    adapter = adapter_for(x)
    if adapter is not None:
        return adapter(x, has_kernel)
    if isinstance(x, float | int | complex | list | tuple):
        return numpy_arrays.adapt_other(x)
    raise not_an_array(x)


def not_an_array(x: object) -> TypeError:
    what = "a string" if isinstance(x, str) else "None" if x is None else f"a {type(x).__name__}"
    return TypeError(f"{what} is not an array: it has no DLPack, no array interface and no buffer of numbers")


def adapter_for(x: object) -> Adapter | None:
    """Return None for what is not an array. Python's numbers and lists are not."""
    kind: type = type(x)
    adapter = _adapter_for_type(kind)
    if adapter is not _by_protocol:
        return adapter
    # Only the object can tell: some set an interface on the instance, and before Python 3.12 a buffer has no name.
    if any(hasattr(x, name) for name in ("__dlpack__", "__cuda_array_interface__", *_NUMPY_PROTOCOLS)):
        return adapter
    try:
        memoryview(x).release()  # type: ignore[arg-type]
    except TypeError:
        return None
    return adapter


@lru_cache(1024)
def _adapter_for_type(kind: type) -> Adapter | None:
    if issubclass(kind, np.ndarray):
        return _numpy
    if issubclass(kind, View | Whole):
        return _already_adapted
    if kind in (dict, list, tuple, float, int, bool, complex, type(None)) or issubclass(kind, str | type):
        return None
    if _extends(kind, "torch", "Tensor"):
        from tensorsan._views import torch_tensors

        SHORTCUTS.update(dict.fromkeys(torch_tensors.PLAIN, torch_tensors.plain_on_gpu))
        return torch_tensors.adapt
    if _extends(kind, "jax", "Array") or _extends(kind, "jax.core", "Tracer"):
        from tensorsan._views import jax_arrays

        return jax_arrays.adapt
    return cuda_arrays.adapt_cupy if _extends(kind, "cupy", "ndarray") else _by_protocol


def _extends(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def _numpy(array: Any, has_kernel: HasKernel) -> Array:
    adapted = numpy_arrays.adapt_array(array)
    if has_kernel("cpu") or not isinstance(adapted, View):
        return adapted
    return numpy_arrays.as_foreign(array, adapted.format)


def _by_protocol(x: Any, has_kernel: HasKernel) -> Array:
    if hasattr(x, "__dlpack__"):
        return dlpack.adapt(x)
    if hasattr(x, "__cuda_array_interface__"):
        return cuda_arrays.adapt_interface(x)
    return numpy_arrays.adapt_other(x)


def _already_adapted(x: Array, has_kernel: HasKernel) -> Array:
    if isinstance(x, View) and x.raw and x.gpu is None and all(x.shape):
        low, high = x.reach()
        for address in (x.address + low // 8, x.address + (high - 1) // 8):
            if not _is_mapped(address):
                raise ValueError(f"{x!r} reaches {address:#x}, where this process has no memory")
    return x


def _is_mapped(address: int) -> bool:
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return not _LIBC.mincore(page, ctypes.c_size_t(1), ctypes.create_string_buffer(1))


_LIBC = ctypes.PyDLL(None)
