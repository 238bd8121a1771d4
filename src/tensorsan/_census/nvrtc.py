"""Compiles a CUDA kernel for one format, and keeps the result on disk."""

import contextlib
import ctypes
import hashlib
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from tensorsan._cache import cache_directory
from tensorsan._errors import TensorsanError
from tensorsan._log import log

SKETCH_VARIANTS = range(4, 7)
"""Those of `Variant` in native/launch.h that sketch. The others take a census."""

_SHARED_FILES = ("cuda_grid.h", "launch.h", "layout.h", "encoding.h")
_FILES = {
    "census": ("cuda_kernel.cu", "cuda_tally.h", *_SHARED_FILES),
    "sketch": ("sketch_kernel.cu", "sketch_launch.h", "sketch.h", *_SHARED_FILES),
}
# Before Volta a kernel can take neither __grid_constant__ arguments nor more than 4 KB of them.
_OLDEST_ARCHITECTURE = 70
_DIGEST_BYTES = hashlib.sha256().digest_size


def version() -> tuple[int, int]:
    major, minor = _call(nvrtc.nvrtcVersion)
    return major, minor


def architectures() -> list[int]:
    """Those for which the kernel compiles."""
    return [each for each in _call(nvrtc.nvrtcGetSupportedArchs)[0] if each >= _OLDEST_ARCHITECTURE]


def kernel_name(variant: int) -> bytes:
    return f"tensorsan_{_kind(variant)}".encode()


def cached_kernel(code: int, variant: int, architecture: int) -> bytes:
    """Return the kernel's machine code. Any number of processes may share the cache, which may also be unwritable."""
    inputs = _sources(_kind(variant)), _options(code, variant, architecture), version()
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    path = cache_directory() / f"{key[:32]}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        # The driver trusts what it loads, so a file that a crash cut short must not reach it.
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    log.debug("compiling a %s kernel for sm_%d, to be kept as %s", _kind(variant), architecture, path)
    cubin = compile_kernel(code, variant, architecture)
    draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    with contextlib.suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return cubin


@contextlib.contextmanager
def _keeping_locale() -> Iterator[None]:
    """NVRTC 12.1 leaves its thread in the C locale, where the program would read and write text files as ASCII."""
    uselocale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))
    before = uselocale(None)
    try:
        yield
    finally:
        uselocale(before)


def compile_kernel(code: int, variant: int, architecture: int) -> bytes:
    """Compile for, say, architecture 90. Needs no GPU."""
    kind = _kind(variant)
    main, *headers = _sources(kind)
    main_name, *header_names = (name.encode() for name in _FILES[kind])
    options = _options(code, variant, architecture)
    (program,) = _call(nvrtc.nvrtcCreateProgram, main, main_name, len(headers), headers, header_names)
    try:
        with _keeping_locale():
            failed = nvrtc.nvrtcCompileProgram(program, len(options), options)[0]
        if failed:
            log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).rstrip(b"\0")
            raise TensorsanError(f"NVRTC could not compile the {kind} for sm_{architecture}:\n{log.decode()}")
        return _fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _kind(variant: int) -> str:
    return "sketch" if variant in SKETCH_VARIANTS else "census"


@cache
def _sources(kind: str) -> tuple[bytes, ...]:
    return tuple((Path(__file__).parent / "native" / name).read_bytes() for name in _FILES[kind])


def _options(code: int, variant: int, architecture: int) -> list[bytes]:
    options = f"-std=c++17 -default-device -arch=sm_{architecture} -DFORMAT_CODE={code}ull -DVARIANT={variant}"
    return options.encode().split()


def _fetch(get_size: Any, get: Any, program: object) -> bytes:
    buffer = bytearray(*_call(get_size, program))
    _call(get, program, buffer)
    return bytes(buffer)


def _call(function: Any, *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status:
        raise TensorsanError(f"{function.__name__} failed with {status.name}")
    return list(results)
