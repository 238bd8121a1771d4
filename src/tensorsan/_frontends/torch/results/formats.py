"""The names and precisions of PyTorch's dtypes."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

_TF32_EPSILON = 2.0**-10
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "matmul", "addbmm"}


@functools.cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@functools.cache
def epsilon_of(dtype: torch.dtype) -> float:
    try:
        return torch.finfo(dtype).eps if is_inexact(dtype) else 0.0
    except (NotImplementedError, RuntimeError):  # packed formats
        return 0.0


def epsilon_of_op(name: str, result: Tensor) -> float:
    return epsilon_on_gpu(name) if result.dtype is torch.float32 and result.is_cuda else epsilon_of(result.dtype)


def epsilon_on_gpu(name: str) -> float:
    """That of an op in float32. A GPU may multiply matrices in TF32."""
    backend = (
        torch.backends.cuda.matmul if name in _PRODUCTS else torch.backends.cudnn if "convolution" in name else None
    )
    return _TF32_EPSILON if backend is not None and _allows_tf32(backend) else epsilon_of(torch.float32)


def _allows_tf32(backend: object) -> bool:
    try:
        return bool(backend.allow_tf32)  # type: ignore[attr-defined]
    except RuntimeError:  # the program used the newer setting, which is there to allow it
        return True
