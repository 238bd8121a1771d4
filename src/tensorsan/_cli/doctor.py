"""`tensorsan doctor`: versions, devices, the backend that each would use, and a self-test."""

import importlib
import importlib.metadata
import platform
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import typer

from tensorsan._cache import cache_directory
from tensorsan._cli.exit_status import CLEAN, UNCHECKED
from tensorsan._imports import is_installed
from tensorsan._render import printable

_PACKAGES = ("tensorsan", "numpy", "ml_dtypes", "torch", "jax", "cupy", "cuda.bindings")

Device = tuple[str, str, Callable[[Any], object]]
"""A name, the backend and why, and a function that puts a NumPy array on the device."""


def doctor() -> None:
    """Show versions and devices, say which backend each would use and why, and test it."""
    from tensorsan._census import cuda

    _row("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    owners = importlib.metadata.packages_distributions()
    for package in _PACKAGES:
        _row(package, _version(package, owners.get(package, []) if package == "cupy" else [package]))
    print()
    healthy = True
    for devices in (_cpu, _torch, _cupy, _jax):
        try:
            for name, backend, upload in devices():
                problem = _self_test(upload)
                healthy &= problem is None
                _row(name, f"{backend}; self-test {'passed' if problem is None else f'FAILED: {problem}'}")
        except Exception as error:  # a broken framework is what a doctor is for
            healthy = False
            _row(devices.__name__[1:], f"FAILED: {type(error).__name__}: {error}")
    _row("CUDA kernel", f"not in use: {reason}" if (reason := cuda.unavailable()) else _cuda_kernel())
    if "torch" in sys.modules:
        _row("PyTorch hook", _hook())
    raise typer.Exit(CLEAN if healthy else UNCHECKED)


def _row(label: str, text: str) -> None:
    print(printable(f"{label:<15}{text}"))


def _version(package: str, distributions: list[str]) -> str:
    try:
        return importlib.metadata.version(distributions[0] if distributions else package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _cuda_kernel() -> str:
    from tensorsan._census import driver, nvrtc

    gpus = ", ".join(f"{driver.device_name(i)} (sm_{driver.architecture(i)})" for i in range(driver.device_count()))
    return "NVRTC {}.{}, cached in {}; {}".format(*nvrtc.version(), cache_directory(), gpus)


def _hook() -> str:
    from tensorsan._frontends.torch.hook_build import native_hook

    hook = native_hook()
    return f"native, cached as {hook.why}" if hook.module else f"in Python, which is slower: {hook.why}"


def _cpu() -> Iterator[Device]:
    from tensorsan._census import cpu

    yield "cpu", f"C++ kernel, {cpu.instruction_sets()[0]}, up to {cpu.thread_limit()} threads", lambda array: array


def _torch() -> Iterator[Device]:
    if is_installed("torch"):
        import torch

        accelerator = torch.accelerator.current_accelerator(check_available=True)
        indices = range(torch.accelerator.device_count() if accelerator else 0)
        for device in ["cpu", *(f"{accelerator}:{index}" for index in indices)]:
            yield f"torch {device}", _backend(device.partition(":")[0]), partial(torch.tensor, device=device)


def _cupy() -> Iterator[Device]:
    if is_installed("cupy"):
        cupy = importlib.import_module("cupy")
        for index in range(cupy.cuda.runtime.getDeviceCount() if cupy.is_available() else 0):
            with cupy.cuda.Device(index):
                yield f"cupy cuda:{index}", _backend("rocm" if cupy.cuda.runtime.is_hip else "cuda"), cupy.asarray


def _jax() -> Iterator[Device]:
    if is_installed("jax"):
        import jax

        for device in jax.local_devices():
            kind = str(device).partition(":")[0] if device.platform == "gpu" else device.platform
            yield f"jax {kind}:{device.id}", _backend(kind), partial(jax.device_put, device=device)


def _backend(kind: str) -> str:
    from tensorsan._census import cuda

    if kind == "cpu":
        return "C++ kernel"
    reason = cuda.unavailable() if kind == "cuda" else f"there is no tuned kernel for {kind}"
    return f"portable, since {reason}" if reason else "CUDA kernel"


def _self_test(upload: Callable[[Any], object]) -> str | None:
    """Count every float16 bit pattern, and compare with NumPy."""
    import numpy as np

    from tensorsan._census import Census, census

    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    size, limits = np.abs(values), np.finfo(np.float16)
    with np.errstate(invalid="ignore"):
        classes = np.isnan(values), np.isposinf(values), np.isneginf(values), size == 0
        counts = [int(each.sum()) for each in (*classes, (size > 0) & (size < limits.tiny), size == limits.max)]
    nan, posinf, neginf, zero, subnormal, at_max = counts
    first = (int(np.isfinite(values).argmin()),)
    wanted = Census(values.size, nan, posinf, neginf, zero, subnormal, at_max, float(limits.max), first, False)
    found = census(upload(values))
    return None if found == wanted else f"expected {wanted}, found {found}"
