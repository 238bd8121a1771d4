"""A real GPU and an emulated one, behind the few calls that the tests need."""

import contextlib

import numpy as np

from census.emulated_gpu import EmulatedDevice
from tensorsan._census import cuda


def _aligned_copy(raw):
    """Keeps the address modulo 256, on which a kernel's choices depend."""
    room = np.zeros(raw.size + 256, np.uint8)
    start = (raw.ctypes.data - room.ctypes.data) % 256
    room[start : start + raw.size] = raw
    return room[start : start + raw.size]


class EmulatedGpu:
    stream = 1

    def __init__(self, build_directory):
        self.device = EmulatedDevice(build_directory)

    @contextlib.contextmanager
    def installed(self, monkeypatch):
        monkeypatch.setattr(cuda, "_devices", {0: self.device})
        monkeypatch.setattr(cuda, "_spare", {})
        monkeypatch.setattr(cuda, "unavailable", lambda: None)
        monkeypatch.setattr(cuda, "device_of", lambda address: 0, raising=False)
        yield self

    def upload(self, raw):
        """Return the address of a copy of some bytes, and its owner."""
        copy = _aligned_copy(raw)
        return copy.ctypes.data, copy

    @contextlib.contextmanager
    def busy(self):
        """Nothing that is launched in here finishes in here."""
        self.device.held = True
        yield
        self.device.held = False


class RealGpu:
    stream = 0

    def upload(self, raw):
        import torch

        skew = raw.ctypes.data % 256
        copy = torch.empty(skew + raw.size, dtype=torch.uint8, device="cuda")[skew:]
        copy.copy_(torch.from_numpy(raw.copy()))
        return copy.data_ptr(), copy

    @contextlib.contextmanager
    def busy(self):
        import torch

        torch.cuda._sleep(400_000_000)
        yield
