"""The libraries whose statuses are known."""

from typing import NamedTuple

from tensorsan.status import _errors as errors
from tensorsan.status._model import Status


class Library(NamedTuple):
    title: str
    error: type[errors.StatusError]
    prefix: str
    """What its names start with, which bindings and people leave off."""
    enums: tuple[str, ...]
    """The names of its enum in Python bindings. One with a dot includes the end of the module's name."""
    advice: str
    """For a failure that has no advice of its own."""


_FIRST = "Look for an earlier error, and run again with CUDA_LAUNCH_BLOCKING=1 to see which call fails first."
_CUBLAS = "CUBLAS_LOGINFO_DBG=1 CUBLAS_LOGDEST_DBG=stderr logs each call with its arguments."
_CUDNN = "CUDNN_LOGLEVEL_DBG=2 CUDNN_LOGDEST_DBG=stderr makes cuDNN give its reasons."
_CUDNN_8 = "CUDNN_LOGERR_DBG=1 CUDNN_LOGDEST_DBG=stderr makes cuDNN give its reasons."
_CUSOLVER = "CUSOLVERDN_LOG_LEVEL=1 makes cuSOLVER give its reasons."
_CUSPARSE = "CUSPARSE_LOG_LEVEL=1 makes cuSPARSE give its reasons."
_LOGGED = "Read what was logged just before."

LIBRARIES = {
    "cuda": Library("CUDA", errors.CudaError, "cudaError", ("cudaError_t",), _FIRST),
    "cuda_driver": Library("CUDA driver", errors.CudaError, "CUDA_ERROR_", ("CUresult",), _FIRST),
    "nvrtc": Library("NVRTC", errors.NvrtcError, "NVRTC_ERROR_", ("nvrtcResult",), "Read nvrtcGetProgramLog's text."),
    "cublas": Library("cuBLAS", errors.CublasError, "CUBLAS_STATUS_", ("cublas.Status",), _CUBLAS),
    "cudnn": Library("cuDNN", errors.CudnnError, "CUDNN_STATUS_", (), _CUDNN),
    "cudnn8": Library("cuDNN 8", errors.CudnnError, "CUDNN_STATUS_", (), _CUDNN_8),
    "cufft": Library("cuFFT", errors.CufftError, "CUFFT_", ("cufft.Result",), _FIRST),
    "curand": Library("cuRAND", errors.CurandError, "CURAND_STATUS_", ("curand.Status",), _FIRST),
    "cusolver": Library("cuSOLVER", errors.CusolverError, "CUSOLVER_STATUS_", ("cusolver.Status",), _CUSOLVER),
    "cusparse": Library("cuSPARSE", errors.CusparseError, "CUSPARSE_STATUS_", ("cusparse.Status",), _CUSPARSE),
    "nccl": Library("NCCL", errors.NcclError, "nccl", ("nccl.Result",), "NCCL_DEBUG=WARN makes NCCL give its reasons."),
    "tensorrt": Library("TensorRT", errors.TensorRTError, "k", ("ErrorCodeTRT",), _LOGGED),
    "plugin": Library("TensorRT plugin", errors.PluginError, "STATUS_", (), _LOGGED),
    "hip": Library("HIP", errors.HipError, "hipError", ("hipError_t",), "AMD_LOG_LEVEL=3 logs each call."),
    "rocblas": Library("rocBLAS", errors.RocblasError, "rocblas_status_", (), "ROCBLAS_LAYER=1 logs each call."),
}
RUNTIMES = ("cuda", "cuda_driver", "hip")
RESTART = "The process must restart: every later call to the GPU will fail too."

_ALIASES = {
    "cudart": "cuda",
    "cuda_runtime": "cuda",
    "driver": "cuda_driver",
    "cublaslt": "cublas",
    "cudnn9": "cudnn",
    "rccl": "nccl",
    "trt": "tensorrt",
    "tensorrt_plugin": "plugin",
}


def heading(status: Status) -> str:
    """Such as "CUDA error 2: cudaErrorMemoryAllocation (out of memory)"."""
    words = f" ({status.message})" if status.message else ""
    kind = "error" if status.failure else "status"
    # A saved report may come from a later version, with more libraries.
    title = LIBRARIES[status.library].title if status.library in LIBRARIES else status.library
    return f"{title} {kind} {status.code}: {status.name}{words}"


def library_named(name: object) -> str:
    key = str(name).lower().replace("-", "_").replace(" ", "_")
    key = _ALIASES.get(key, key)
    if key not in LIBRARIES:
        raise ValueError(f"unknown library {name!r}; the choices are {', '.join(LIBRARIES)}")
    return key


def library_of(enum: type) -> str | None:
    names = {enum.__name__, f"{enum.__module__.rpartition('.')[2]}.{enum.__name__}"}
    return next((key for key, library in LIBRARIES.items() if names.intersection(library.enums)), None)
