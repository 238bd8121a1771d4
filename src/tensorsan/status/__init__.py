"""The status codes of GPU libraries: what they mean, typed errors for them, and finding them in logs."""

from tensorsan.status._checks import check, errcheck, expect, returns_status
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
from tensorsan.status._explain import explain
from tensorsan.status._model import Explanation, Status
from tensorsan.status._required import require
from tensorsan.status._table import lookup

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
