"""Views of CuPy arrays, and of anything with the CUDA array interface."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorsan._views.foreign import Foreign, Library
from tensorsan._views.numpy_arrays import storage_of
from tensorsan._views.piece import Array, HasKernel
from tensorsan._views.stored import Storage
from tensorsan._views.strided import StridedView
from tensorsan._views.view import View


def adapt_cupy(array: Any, has_kernel: HasKernel) -> Array:
    cupy = sys.modules["cupy"]
    stored, gpu = _storage(array, array.dtype), array.device.id
    if cupy.cuda.runtime.is_hip or not has_kernel("cuda"):
        return Foreign(array, Library(cupy), stored.format, array.shape, "cuda")
    stream = cupy.cuda.get_current_stream(gpu).ptr
    view = StridedView(array.data.ptr, stored, array.shape, array.strides, array, gpu, stream)
    view.any_context = True
    return view


def adapt_interface(x: Any) -> Array:
    interface = x.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"this {type(x).__name__} has a mask, which tensorsan cannot apply on a GPU")
    # The interface has no words for bfloat16 and its like, but the array's dtype may.
    dtype = x.dtype if isinstance(getattr(x, "dtype", None), np.dtype) else np.dtype(interface["typestr"])
    _storage(x, dtype)
    return View(
        interface["data"][0],
        dtype,
        interface["shape"],
        byte_strides=interface.get("strides"),
        device="cuda",
        stream=interface.get("stream") or 0,
        owner=x,
    )._array


def _storage(x: object, dtype: np.dtype[Any]) -> Storage:
    stored = storage_of(dtype)
    if stored is None or stored.format.bits < 8:
        raise TypeError(f"this {type(x).__name__} holds {dtype}, which does not say enough; describe it with a View")
    return stored
