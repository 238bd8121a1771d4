"""The CUDA kernel compiles, which needs NVRTC but no GPU, and its cache survives crowds and damage."""

import ctypes
import importlib.metadata
import locale
import subprocess
import sys

import pytest

from tensorsan import formats
from tensorsan._census import codes, driver, kernel_code, nvrtc

FLOAT32 = kernel_code(formats.get("float32"))
# Between them these take every branch that depends on the format.
CASES = [
    ("float32", 0, 0),
    ("bfloat16", 0, 2),
    ("float8_e4m3fnuz", 0, 1),
    ("float8_e8m0fnu", 0, 3),
    ("float6_e2m3fn", codes.PACKED, 0),
    ("complex32", codes.NEGATED_IMAGINARY, 0),
    ("float64", codes.SWAPPED, 0),
    ("int4", codes.PACKED, 0),
    ("float16", 0, 4),
    ("int64", 0, 5),
    ("float8_e4m3fn", 0, 6),
]


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize(("name", "flags", "variant"), CASES)
def test_compiles(name, flags, variant, architecture):
    code = kernel_code(formats.get(name)) | flags
    assert nvrtc.kernel_name(variant) in nvrtc.compile_kernel(code, variant, architecture)


def test_compiles_for_gpus_without_warp_reductions():
    assert nvrtc.kernel_name(0) in nvrtc.compile_kernel(FLOAT32, 0, 75)


@pytest.mark.parametrize(("kind", "variant"), [("census", 0), ("sketch", 4)])
def test_the_oldest_nvrtc_compiles_for_the_oldest_gpu(kind, variant):
    """The bindings load only their own major version of NVRTC, so this one is called directly."""
    files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    paths = {file.name: str(file.locate()) for file in files}
    ctypes.CDLL(next(path for name, path in paths.items() if name.startswith("libnvrtc-builtins.so.12")))
    old, program = ctypes.CDLL(paths["libnvrtc.so.12"]), ctypes.c_void_p()

    def strings(items):
        return (ctypes.c_char_p * len(items))(*items)

    (main, *headers), (name, *names) = nvrtc._sources(kind), [name.encode() for name in nvrtc._FILES[kind]]
    assert old.nvrtcCreateProgram(ctypes.byref(program), main, name, len(names), strings(headers), strings(names)) == 0
    options = nvrtc._options(kernel_code(formats.get("bfloat16")), variant, nvrtc._OLDEST_ARCHITECTURE)
    encoding = locale.getencoding()
    with nvrtc._keeping_locale():
        assert old.nvrtcCompileProgram(program, len(options), strings(options)) == 0
    assert locale.getencoding() == encoding


@pytest.mark.parametrize(("gpus", "usable"), [([70, 90], True), ([60], False), ([90, 61], False)])
def test_gpus_before_volta_get_the_portable_backend(monkeypatch, gpus, usable):
    # As NVRTC 12.6 answers, which comes with the builds of PyTorch that serve those GPUs.
    supported = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90]
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcGetSupportedArchs", lambda: (0, supported))
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 6))
    monkeypatch.setattr(driver, "call", lambda *arguments: 12060)
    monkeypatch.setattr(driver, "device_count", lambda: len(gpus))
    monkeypatch.setattr(driver, "architecture", gpus.__getitem__)
    reason = driver.why_unusable()
    assert reason is None if usable else reason.endswith(f"cannot compile the kernel for sm_{gpus[-1]}")


def test_processes_share_the_cache_and_a_damaged_entry_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSAN_CACHE", str(tmp_path))
    program = f"from tensorsan._census import nvrtc; nvrtc.cached_kernel({FLOAT32}, 0, 90)"
    crowd = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(3)]
    assert [process.wait() for process in crowd] == [0, 0, 0]
    (entry,) = tmp_path.iterdir()
    whole, written = entry.read_bytes(), entry.stat().st_ino
    kernel = nvrtc.cached_kernel(FLOAT32, 0, 90)
    assert entry.stat().st_ino == written
    entry.write_bytes(whole[:-100])
    assert nvrtc.cached_kernel(FLOAT32, 0, 90) == kernel
    assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_no_obstacle(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORSAN_CACHE", str(tmp_path / "file" / "cache"))
    assert nvrtc.kernel_name(0) in nvrtc.cached_kernel(FLOAT32, 0, 90)
