"""One GPU, through the CUDA driver: its context, its kernels and memory for their results."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, NoReturn

from cuda.bindings import driver

from tensorsan._census import _native, nvrtc
from tensorsan._errors import TensorsanError

# In the order of `Driver` in native/queue.h.
_HOT_FUNCTIONS = (
    "cuLaunchKernelEx",
    "cuCtxGetCurrent",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuStreamIsCapturing",
)
# Kernel arguments over 4 KB arrived with CUDA 12.1.
_OLDEST_VERSION = (12, 1)
_Attribute = driver.CUdevice_attribute


def why_unusable() -> str | None:
    call(driver.cuInit, 0)
    number = call(driver.cuDriverGetVersion)
    driver_version, nvrtc_version = (number // 1000, number % 1000 // 10), nvrtc.version()
    versions = "the driver is for CUDA {}.{} and NVRTC is {}.{}".format(*driver_version, *nvrtc_version)
    if min(driver_version, nvrtc_version) < _OLDEST_VERSION:
        return f"{versions}, but both must be 12.1 or later"
    if nvrtc_version[0] > driver_version[0]:
        return f"{versions}, whose code that driver cannot load"
    for index in range(device_count()):
        if architecture(index) not in nvrtc.architectures():
            return f"{versions}, which cannot compile for sm_{architecture(index)}"
    return None


def device_count() -> int:
    return int(call(driver.cuDeviceGetCount))


def device_name(index: int) -> str:
    return str(call(driver.cuDeviceGetName, 256, index).partition(b"\0")[0].decode())


def architecture(index: int) -> int:
    major = call(driver.cuDeviceGetAttribute, _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, index)
    minor = call(driver.cuDeviceGetAttribute, _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, index)
    return int(10 * major + minor)


def device_of(address: int) -> int | None:
    """Return the device that owns the memory, or None if CUDA does not know the address."""
    status, index = driver.cuPointerGetAttribute(
        driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
    )
    return None if status else int(index)


class Device:
    """Works in the primary context, which every framework shares."""

    def __init__(self, index: int) -> None:
        call(driver.cuInit, 0)
        self._architecture = architecture(index)
        self._context = call(driver.cuDevicePrimaryCtxRetain, index)
        with self._current():
            self._stream = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._probe = call(driver.cuMemAlloc, 1)
        library = ctypes.CDLL("libcuda.so.1")
        self.gpu = _native.Gpu(
            [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _HOT_FUNCTIONS],
            int(self._context),
            call(driver.cuDeviceGetAttribute, _Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, index),
            self._architecture >= 90,
            self._load_kernel,
            _fail,
        )

    def allocate(self, device_bytes: int, host_bytes: int) -> tuple[int, int]:
        """Return zeroed device memory, and host memory that the device can write. Neither is ever freed."""
        with self._current():
            on_device = call(driver.cuMemAlloc, device_bytes)
            call(driver.cuMemsetD8Async, on_device, 0, device_bytes, self._stream)
            call(driver.cuStreamSynchronize, self._stream)
            flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
            return int(on_device), int(call(driver.cuMemHostAlloc, host_bytes, flags))

    def ensure_alive(self) -> None:
        """Raise if a fault in any kernel has killed the context. Waits for nothing."""
        with self._current():
            call(driver.cuMemsetD8Async, self._probe, 0, 1, self._stream)
            (status,) = driver.cuStreamQuery(self._stream)
        if status not in (driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_NOT_READY):
            _fail("waiting for a census", status)

    def synchronize(self) -> None:
        with self._current():
            call(driver.cuCtxSynchronize)

    def read(self, address: int, size: int, stream: int) -> bytearray:
        copy = bytearray(size)
        with self._current():
            call(driver.cuMemcpyDtoHAsync, copy, address, size, stream)
            call(driver.cuStreamSynchronize, stream)
        return copy

    def _load_kernel(self, code: int, variant: int) -> int:
        cubin = nvrtc.cached_kernel(code, variant, self._architecture)
        with self._current():
            return int(call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, cubin), nvrtc.KERNEL_NAME))

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        call(driver.cuCtxPushCurrent, self._context)
        # Otherwise a graph capture, on any thread, would be spoiled by calls that never touch its stream.
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        status, mode = driver.cuThreadExchangeStreamCaptureMode(relaxed)
        try:
            yield
        finally:
            if not status:
                driver.cuThreadExchangeStreamCaptureMode(mode)
            driver.cuCtxPopCurrent()


def call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        _fail(function.__name__, status)
    return results[0] if results else None


def _fail(what: str, status: int) -> NoReturn:
    # The tables are read only at a failure.
    from tensorsan.status._libraries import heading
    from tensorsan.status._table import status_of

    raise TensorsanError(f"{what} failed with {heading(status_of('cuda_driver', int(status)))}")
