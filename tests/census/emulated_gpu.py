"""A device that runs the real CUDA kernels, and the real queues, on host memory."""

import ctypes
import subprocess
from collections import deque
from pathlib import Path

import numpy as np

from tensorsan._census import _native, cuda, nvrtc

NATIVE = Path(cuda.__file__).parent / "native"
_POINTER = ctypes.c_void_p


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", _POINTER),
    )


class EmulatedDevice:
    """Launches run at once; while `held` they queue up, and while `graph` is a list they are captured into it."""

    def __init__(self, build_directory):
        self.held = False
        self.graph = None
        self.launches = 0
        self._directory = build_directory
        self._waiting = deque()
        self._kernels = []
        self._memory = []
        succeed = ctypes.CFUNCTYPE(ctypes.c_int, _POINTER)(lambda _: 0)
        self._functions = [
            ctypes.CFUNCTYPE(ctypes.c_int, _POINTER, _POINTER, ctypes.POINTER(_POINTER), _POINTER)(self._launch),
            *[succeed] * 3,
            ctypes.CFUNCTYPE(ctypes.c_int, _POINTER, ctypes.POINTER(ctypes.c_int))(self._is_capturing),
        ]
        addresses = [ctypes.cast(function, _POINTER).value for function in self._functions]
        # One multiprocessor, so that small tensors already make blocks loop.
        self.gpu = _native.Gpu(addresses, 0, 1, False, self._load_kernel, print)

    def allocate(self, *sizes):
        self._memory += [np.zeros(size, np.uint8) for size in sizes]
        return [block.ctypes.data for block in self._memory[-2:]]

    def run(self, launches):
        for library, variant, blocks, argument in launches:
            library.launch(variant, blocks, argument)

    def follow_capture(self, stream):
        assert self.graph is not None

    def synchronize(self):
        while self._waiting:
            self.run([self._waiting.popleft()])

    ensure_alive = synchronize

    def read(self, address, size, stream):
        return bytearray(ctypes.string_at(address, size))

    def start_copy(self, host, address, size, stream):
        """It lands when it is waited for, or is asked for while the device is not held."""
        return host, ctypes.string_at(address, size)

    def has_finished(self, event, *, wait):
        if wait or not self.held:
            ctypes.memmove(*event, len(event[1]))
        return wait or not self.held

    def _load_kernel(self, code, variant):
        sketches = variant in nvrtc.SKETCH_VARIANTS
        built = self._directory / f"{code}-{variant if sketches else 'census'}.so"
        if not built.exists():
            # Both ways of taking a maximum get their turn.
            architecture = 800 if bin(code).count("1") % 2 else 900
            flags = f"-std=c++17 -shared -fPIC -w -DFORMAT_CODE={code}ull -D__CUDA_ARCH__={architecture}".split()
            flags += [f"-DVARIANT={variant}"] if sketches else []
            source = Path(__file__).with_suffix(".cpp")
            subprocess.run(
                ["c++", *flags, "-fvisibility-inlines-hidden", "-I", NATIVE, source, "-o", built], check=True
            )
        # PyDLL keeps the GIL, which the fibers' static state needs.
        self._kernels.append((ctypes.PyDLL(str(built)), variant))
        return len(self._kernels)

    def _launch(self, config, function, arguments, _):
        library, variant = self._kernels[function - 1]
        argument = ctypes.string_at(arguments[0], library.argument_bytes(variant))
        launch = library, variant, _LaunchConfig.from_address(config).grid[0], argument
        self.launches += 1
        (self._waiting if self.graph is None else self.graph).append(launch)
        if not self.held:
            self.synchronize()
        return 0

    def _is_capturing(self, stream, status):
        status[0] = self.graph is not None
        return 0
