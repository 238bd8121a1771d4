"""One GPU, through the CUDA driver: its context, its kernels and memory for their results."""

import contextlib
import ctypes

from cuda.bindings import driver

from tensorsan._census import nvrtc
from tensorsan._census._native import Gpu
from tensorsan._census.captures import Captures
from tensorsan._census.contexts import gpu_and_context, primary_context
from tensorsan._census.driver_calls import call, fail, made_current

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
            return f"{versions}, which cannot compile the kernel for sm_{architecture(index)}"
    return None


def device_count() -> int:
    return int(call(driver.cuDeviceGetCount))


def device_name(index: int) -> str:
    return str(call(driver.cuDeviceGetName, 256, index).partition(b"\0")[0].decode())


def architecture(index: int) -> int:
    major = call(driver.cuDeviceGetAttribute, _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, index)
    minor = call(driver.cuDeviceGetAttribute, _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, index)
    return int(10 * major + minor)


class Device:
    """Works in one context: a GPU's primary one, which every framework shares, or one that the program has made."""

    def __init__(self, number: int) -> None:
        index, self._context = gpu_and_context(number)
        self._primary = primary_context(index)
        self._captures = Captures(index)
        self._architecture = architecture(index)
        self._events: list[int] = []
        with self._current():
            self._stream = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._probe = call(driver.cuMemAlloc, 1)
        library = ctypes.CDLL("libcuda.so.1")
        self.gpu = Gpu(
            [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _HOT_FUNCTIONS],
            int(self._context),
            call(driver.cuDeviceGetAttribute, _Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, index),
            self._architecture >= 90,
            self._load_kernel,
            fail,
        )

    def allocate(self, device_bytes: int, host_bytes: int) -> tuple[int, int]:
        """Return zeroed device memory, and host memory that the device can write. Neither is ever freed."""
        with self._current():
            on_device = call(driver.cuMemAlloc, device_bytes)
            call(driver.cuMemsetD8Async, on_device, 0, device_bytes, self._stream)
            call(driver.cuStreamSynchronize, self._stream)
        # The host goes on reading this, so it must not be freed with a context that the program destroys.
        with made_current(self._primary):
            flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
            return int(on_device), int(call(driver.cuMemHostAlloc, host_bytes, flags))

    def ensure_alive(self) -> None:
        """Raise if a fault in any kernel has killed the context. Waits for nothing."""
        with self._current():
            call(driver.cuMemsetD8Async, self._probe, 0, 1, self._stream)
            (status,) = driver.cuStreamQuery(self._stream)
        if status not in (driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_NOT_READY):
            fail("waiting for a census", status)

    def follow_capture(self, stream: int) -> None:
        with self._current():
            self._captures.follow(stream)

    def synchronize(self) -> None:
        """Wait for all streams. While one is being captured that is not allowed, and nothing is waited for."""
        with self._current():
            if not self._captures.any_under_way():
                call(driver.cuCtxSynchronize)

    def read(self, address: int, size: int, stream: int) -> bytearray:
        copy = bytearray(size)
        with self._current():
            call(driver.cuMemcpyDtoHAsync, copy, address, size, stream)
            call(driver.cuStreamSynchronize, stream)
        return copy

    def start_copy(self, host: int, address: int, size: int, stream: int) -> int:
        """Queue a copy to pinned memory. Returns an event for `has_finished`."""
        with self._current():
            call(driver.cuMemcpyDtoHAsync, host, address, size, stream)
            flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
            event = self._events.pop() if self._events else int(call(driver.cuEventCreate, flags))
            call(driver.cuEventRecord, event, stream)
        return event

    def has_finished(self, event: int, *, wait: bool) -> bool:
        """Once this is true, the event is used again."""
        with self._current():
            (status,) = (driver.cuEventSynchronize if wait else driver.cuEventQuery)(event)
        if status == driver.CUresult.CUDA_ERROR_NOT_READY:
            return False
        if status:
            fail("waiting for a census", status)
        self._events.append(event)
        return True

    def _load_kernel(self, code: int, variant: int) -> int:
        cubin = nvrtc.cached_kernel(code, variant, self._architecture)
        with self._current():
            module = call(driver.cuModuleLoadData, cubin)
            return int(call(driver.cuModuleGetFunction, module, nvrtc.kernel_name(variant)))

    def _current(self) -> contextlib.AbstractContextManager[None]:
        return made_current(self._context)
