"""Fixtures that run one test on every backend and every instruction set."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tensorsan as ts
from census.gpus import EmulatedGpu, RealGpu
from census.oracle import NAMES, PARTS
from tensorsan._census import backends, cpu
from tensorsan._checks import deferred

KERNELS = [*cpu.instruction_sets(), "emulated", pytest.param("cuda", marks=pytest.mark.gpu)]
PORTABLE = ["numpy", "torch", "jax", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("torch-cuda", "cupy"))]

# Each format costs the emulator a compilation, and JAX several. Between them, these take every branch.
FEW = ["float32", "bfloat16", "float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn", "complex32", "complex128", "int8"]


@functools.cache
def _emulated_gpu():
    directory = tempfile.TemporaryDirectory()
    return EmulatedGpu(Path(directory.name)), directory


def use_portable_backend(monkeypatch):
    monkeypatch.setattr(backends, "KERNELS", set())
    monkeypatch.setattr(deferred, "_backlog", deferred._Backlog())


class Backend:
    """`place` puts a NumPy array where this backend counts it; `names` are the formats that it is tested on."""

    def __init__(self, name, monkeypatch):
        self.name, self.names, self.gpu = name, NAMES, None
        if name == "cuda":
            self.gpu = RealGpu()
        elif name == "emulated":
            self.gpu, self.names = _emulated_gpu()[0].install(monkeypatch), [n for n in FEW if n in NAMES]
        elif name in cpu.instruction_sets():
            cpu.use_instruction_set(name)
        else:
            use_portable_backend(monkeypatch)
        if name.startswith("torch"):
            import torch

            self.names = [n for n in NAMES if hasattr(torch, n) and ts.formats.get(n).bits >= 8]
        elif name == "jax":
            self.names = ["float32", "bfloat16", "float8_e4m3fnuz", "float4_e2m1fn", "complex64", "int4", "uint32"]
        elif name == "cupy":
            self.names = [n for n in NAMES if hasattr(np, n)]

    def place(self, array):
        if self.gpu:
            return self.gpu.view(array)
        if self.name.startswith("torch"):
            return to_torch(array).to("cuda" if self.name == "torch-cuda" else "cpu")
        if self.name == "jax":
            import jax

            return jax.device_put(array, jax.devices("cpu")[0])
        if self.name == "cupy":
            import cupy

            return cupy.asarray(array.copy())
        return array

    def packed(self, raw, name, shape, **options):
        if self.gpu:
            return self.gpu.packed(raw, name, shape, **options)
        return ts.View(raw.ctypes.data, name, shape, owner=raw, **options)


def to_torch(array):
    import torch

    name = array.dtype.name
    lanes = array.copy().reshape(-1).view(f"i{array.itemsize // (2 if name in PARTS else 1)}")
    return torch.tensor(lanes).clone(memory_format=torch.contiguous_format).view(getattr(torch, name)).view(array.shape)


def _backend(request, monkeypatch):
    yield Backend(request.param, monkeypatch)
    cpu.use_instruction_set(cpu.instruction_sets()[0])


backend = pytest.fixture(params=KERNELS + PORTABLE, name="backend")(_backend)
kernel = pytest.fixture(params=KERNELS, name="kernel")(_backend)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    return Backend(request.param, monkeypatch).gpu
