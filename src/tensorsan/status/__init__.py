"""The status codes of GPU libraries: what they mean, typed errors for them, and finding them in logs."""

from importlib import import_module
from typing import TYPE_CHECKING

from tensorsan.status._errors import (
    CublasError,
    CudaError,
    CudnnError,
    CufftError,
    CurandError,
    CusolverError,
    CusparseError,
    HipError,
    NcclError,
    NvrtcError,
    PluginError,
    RocblasError,
    StatusError,
    TensorRTError,
)
from tensorsan.status._model import Explanation, Status

if TYPE_CHECKING:
    from tensorsan.status._checks import check, errcheck, expect, returns_status
    from tensorsan.status._explain import explain
    from tensorsan.status._required import require
    from tensorsan.status._table import lookup

# Every report imports this package for its dataclasses, so the functions are loaded when they are used.
_HOMES = {
    **dict.fromkeys(("check", "errcheck", "expect", "returns_status"), "_checks"),
    "explain": "_explain",
    "lookup": "_table",
    "require": "_required",
}

__all__ = [
    "CublasError",
    "CudaError",
    "CudnnError",
    "CufftError",
    "CurandError",
    "CusolverError",
    "CusparseError",
    "Explanation",
    "HipError",
    "NcclError",
    "NvrtcError",
    "PluginError",
    "RocblasError",
    "Status",
    "StatusError",
    "TensorRTError",
    "check",
    "errcheck",
    "expect",
    "explain",
    "lookup",
    "require",
    "returns_status",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    function = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return function


def __dir__() -> list[str]:
    return __all__
