"""Picks the adapter for an object. A framework's is loaded only if the framework already is."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tensorsan._views import bitsandbytes, cuda_arrays, dlpack, numpy_arrays, pandas_tables, scipy_sparse
from tensorsan._views.held import HeldStorage
from tensorsan._views.piece import Array, HasKernel, pieces_of
from tensorsan._views.readable import require_readable
from tensorsan._views.strided import MAX_AXES, OnGpu, StridedView
from tensorsan._views.view import View

Adapter = Callable[[Any, HasKernel], Array]

SHORTCUTS: dict[type, Callable[[Any], OnGpu | None]] = {}
"""By exact type, once its adapter is loaded: a quicker way to the memory of an everyday array on a GPU."""

PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array_interface__", "__array_struct__", "__array__")


def adapt(x: object, has_kernel: HasKernel) -> Array:
    adapter = adapter_for(x)
    if adapter is not None:
        return adapter(x, has_kernel)
    if isinstance(x, list | tuple):
        _refuse_cycles(x, ())
    if isinstance(x, float | int | complex | list | tuple):
        return numpy_arrays.adapt_other(x)
    raise not_an_array(x)


def _refuse_cycles(items: list[Any] | tuple[Any, ...], around: tuple[int, ...]) -> None:
    """NumPy would follow a list that holds itself twice down 2**64 paths."""
    if id(items) in around:
        raise ValueError(f"a cyclic {type(items).__name__} is not an array")
    if len(around) >= MAX_AXES:
        raise ValueError(f"lists nested more than {MAX_AXES} deep are not an array")
    for item in items:
        if isinstance(item, list | tuple):
            _refuse_cycles(item, (*around, id(items)))


def not_an_array(x: object) -> TypeError:
    name = "string" if isinstance(x, str) else type(x).__name__
    what = "None" if x is None else f"{'an' if name.lower().startswith(tuple('aeio')) else 'a'} {name}"
    return TypeError(f"{what} is not an array: it has no DLPack, no array interface and no buffer of numbers")


def adapter_for(x: object) -> Adapter | None:
    """Return None for what is not an array. Python's numbers and lists are not."""
    kind: type = type(x)
    adapter = _adapter_for_type(kind)
    if adapter is not _by_protocol:
        return adapter
    # Only the object can tell: some set an interface on the instance, and before Python 3.12 a buffer has no name.
    if any(hasattr(x, name) for name in PROTOCOLS):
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
    if issubclass(kind, View):
        return _described
    if kind in (dict, list, tuple, float, int, bool, complex, type(None)) or issubclass(kind, str | type):
        return None
    if _extends(kind, "torch", "Tensor"):
        from tensorsan._views import torch_tensors

        SHORTCUTS.update(dict.fromkeys(torch_tensors.PLAIN, torch_tensors.plain_on_gpu))
        quantized = any(_extends(kind, "bitsandbytes.nn.modules", name) for name in ("Params4bit", "Int8Params"))
        return bitsandbytes.adapt if quantized else torch_tensors.adapt
    if _extends(kind, "jax", "Array") or _extends(kind, "jax.core", "Tracer"):
        from tensorsan._views import jax_arrays

        return jax_arrays.adapt
    if _extends(kind, "pandas", "DataFrame"):
        return pandas_tables.adapt_frame
    if _extends(kind, "pandas", "Series"):
        return pandas_tables.adapt_series
    if _extends(kind, "scipy.sparse", "sparray") or _extends(kind, "scipy.sparse", "spmatrix"):
        return scipy_sparse.adapt
    return cuda_arrays.adapt_cupy if _extends(kind, "cupy", "ndarray") else _by_protocol


def _extends(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def _numpy(array: Any, has_kernel: HasKernel) -> Array:
    adapted = numpy_arrays.adapt_array(array)
    if has_kernel("cpu") or not isinstance(adapted, StridedView):
        return adapted
    return numpy_arrays.as_foreign(array, adapted.format)


def _by_protocol(x: Any, has_kernel: HasKernel) -> Array:
    if hasattr(x, "__dlpack__"):
        return dlpack.adapt(x)
    if hasattr(x, "__cuda_array_interface__"):
        return cuda_arrays.adapt_interface(x)
    return numpy_arrays.adapt_other(x)


def _described(view: View, has_kernel: HasKernel) -> Array:
    array = view._array
    for piece in pieces_of(array):
        if isinstance(piece, StridedView) and isinstance(piece.owner, HeldStorage):
            piece.owner.require_in_place()
        # `blas` has tried the ends of a raw buffer that it was given, but not what a table points to.
        if isinstance(piece, StridedView) and piece.gpu is None and (piece.indirect or (piece.raw and piece is array)):
            require_readable(piece)
    return array
