"""Views of anything that speaks DLPack."""

from __future__ import annotations

import ctypes
from typing import Any

from tensorsan import formats
from tensorsan._views.piece import Array, NoDataError
from tensorsan._views.stored import storage
from tensorsan._views.strided import StridedView, dense_strides, with_lanes

# DLDeviceType: the CPU, and host memory pinned by CUDA or ROCm; CUDA, and its managed memory.
ON_HOST = (1, 3, 11)
ON_CUDA = (2, 13)
_LEGACY_DEFAULT_STREAM = 1
_SUBBYTE_IS_PADDED = 4
_WRAP = 8 << 64


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def adapt(x: Any) -> Array:
    device_type, device_id = x.__dlpack_device__()
    if device_type not in ON_HOST + ON_CUDA:
        raise TypeError(
            f"this {type(x).__name__} is on DLPack device type {int(device_type)}, which tensorsan can read only "
            "through PyTorch, CuPy or JAX; convert it with their from_dlpack()"
        )
    gpu = device_id if device_type in ON_CUDA else None
    try:
        capsule = _export(x) if gpu is None else _export_from_gpu(x)
    except BufferError as error:
        raise ValueError(f"this {type(x).__name__} refuses to export its values through DLPack: {error}") from None
    tensor, flags = _open(capsule)

    format = formats.get((tensor.code, tensor.bits), "dlpack")
    if format.bits < 8 and tensor.lanes == 1 and flags is None:
        raise TypeError(f"this {type(x).__name__} uses a DLPack too old to say whether its {format} is packed")
    stored = storage(format, 1, format.bits < 8 and not (flags or 0) & _SUBBYTE_IS_PADDED)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    if not tensor.data and all(shape):
        raise NoDataError(f"this {type(x).__name__} holds no data: its address is null")
    elements = tensor.strides[: tensor.ndim] if tensor.strides else dense_strides(shape)
    # CuPy divides a negative stride as an unsigned number, and counts on the byte offsets to wrap as they do in C.
    strides = tuple(
        (stride * stored.value_bits * tensor.lanes + _WRAP // 2) % _WRAP - _WRAP // 2 for stride in elements
    )
    # The capsule stays unconsumed, so it frees the tensor when the view is gone.
    view = StridedView(tensor.data + tensor.byte_offset, stored, shape, strides, capsule, gpu, lent=True)
    view.any_context = True
    return view if tensor.lanes == 1 else with_lanes(view, tensor.lanes)


def _export(x: Any, **options: int) -> object:
    try:
        return x.__dlpack__(max_version=(1, 1), **options)
    except TypeError:  # a producer from before version 1
        return x.__dlpack__(**options)


def _export_from_gpu(x: Any) -> object:
    try:
        # The producer makes this stream wait for its own.
        return _export(x, stream=_LEGACY_DEFAULT_STREAM)
    except RuntimeError:  # TensorFlow refuses every stream, and waits for its device instead
        return _export(x)


def _open(capsule: object) -> tuple[_Tensor, int | None]:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), None
    versioned = _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if versioned.version[0] != 1:
        raise TypeError(f"DLPack version {versioned.version[0]} is newer than tensorsan; upgrade tensorsan")
    return versioned.tensor, versioned.flags
