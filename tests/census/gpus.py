"""A real GPU and an emulated one, behind the few calls that the tests need."""

import contextlib
import ctypes

import numpy as np
from numpy.lib.array_utils import byte_bounds

import tensorsan as ts
from census.emulated_gpu import EmulatedDevice
from tensorsan._census import backends, cuda
from tensorsan._checks import deferred
from tensorsan._views import StridedView, as_view
from tensorsan._views.numpy_arrays import storage_of


def _aligned_copy(raw):
    """Keeps the address modulo 256, on which a kernel's choices depend."""
    room = np.zeros(raw.size + 256, np.uint8)
    start = (raw.ctypes.data - room.ctypes.data) % 256
    room[start : start + raw.size] = raw
    return room[start : start + raw.size]


class Gpu:
    def view(self, array):
        """Return a View of a copy of the array, with the same strides and alignment."""
        low, high = byte_bounds(array)
        address, owner = self.upload(np.frombuffer((ctypes.c_char * (high - low)).from_address(low), np.uint8))
        address += array.ctypes.data - low
        return as_view(StridedView(address, storage_of(array.dtype), array.shape, array.strides, owner, 0, self.stream))

    def packed(self, raw, name, shape, **options):
        address, owner = self.upload(raw)
        return ts.View(address, name, shape, device="cuda", stream=self.stream, owner=owner, **options)


class EmulatedGpu(Gpu):
    stream = 1

    def __init__(self, build_directory):
        self.device = EmulatedDevice(build_directory)

    def install(self, monkeypatch):
        monkeypatch.setattr(cuda, "_devices", {0: self.device})
        monkeypatch.setattr(cuda, "_spare", {})
        monkeypatch.setattr(cuda, "unavailable", lambda: None)
        monkeypatch.setattr(cuda, "device_of", lambda address: 0)
        monkeypatch.setattr(backends, "_idle_queues", {})
        monkeypatch.setattr(deferred, "_backlog", deferred._Backlog())
        return self

    def upload(self, raw):
        """Return the address of a copy of some bytes, and its owner."""
        copy = _aligned_copy(raw)
        return copy.ctypes.data, copy

    def write(self, owner, array):
        owner[:] = array.view(np.uint8)

    def capture(self, work):
        """Capture `work(stream)` in a graph, and return a function that replays it."""
        graph = self.device.graph = []
        try:
            work(self.stream)
        finally:
            self.device.graph = None
        return lambda: self.device.run(graph)

    @contextlib.contextmanager
    def busy(self):
        """Nothing that is launched in here finishes in here."""
        self.device.held = True
        yield
        self.device.held = False


class RealGpu(Gpu):
    stream = 0

    def upload(self, raw):
        import torch

        skew = raw.ctypes.data % 256
        copy = torch.empty(skew + raw.size, dtype=torch.uint8, device="cuda")[skew:]
        copy.copy_(torch.from_numpy(raw.copy()))
        return copy.data_ptr(), copy

    def write(self, owner, array):
        import torch

        owner.copy_(torch.from_numpy(array.view(np.uint8)))

    def capture(self, work):
        import torch

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work(torch.cuda.current_stream().cuda_stream)
        return graph.replay

    @contextlib.contextmanager
    def busy(self):
        import torch

        torch.cuda._sleep(400_000_000)
        yield
