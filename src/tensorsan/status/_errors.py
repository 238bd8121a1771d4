"""An error class for each library."""

from tensorsan._errors import TensorsanError
from tensorsan.status._model import Status


class StatusError(TensorsanError, RuntimeError):
    """A GPU library failed. `file`, `function` and `line` are those of the code that checked its status."""

    # A DataLoader raises a worker's error again from its text alone.
    status: Status | None = None
    message: str | None = None
    file: str | None = None
    function: str | None = None
    line: int | None = None


class CudaError(StatusError):
    """The CUDA runtime or driver failed."""


class NvrtcError(StatusError):
    """NVRTC failed."""


class CublasError(StatusError):
    """cuBLAS failed."""


class CudnnError(StatusError):
    """cuDNN failed."""


class CufftError(StatusError):
    """cuFFT failed."""


class CurandError(StatusError):
    """cuRAND failed."""


class CusolverError(StatusError):
    """cuSOLVER failed."""


class CusparseError(StatusError):
    """cuSPARSE failed."""


class NcclError(StatusError):
    """NCCL failed."""


class TensorRTError(StatusError):
    """TensorRT failed."""


class PluginError(StatusError):
    """A TensorRT plugin failed, or an `expect` did."""


class HipError(StatusError):
    """HIP failed."""


class RocblasError(StatusError):
    """rocBLAS failed."""


OUT_OF_MEMORY: dict[type[StatusError], type[StatusError]] = {
    kind: type(kind.__name__.replace("Error", "MemoryError"), (kind, MemoryError), {"__module__": __name__})
    for kind in StatusError.__subclasses__()
}
"""For each class, a subclass that is also a MemoryError."""

# Pickle finds a class by its module and name.
globals().update({kind.__name__: kind for kind in OUT_OF_MEMORY.values()})
for _kind in (StatusError, *OUT_OF_MEMORY):
    _kind.__module__ = "tensorsan.status"
