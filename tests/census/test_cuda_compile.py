"""The CUDA kernel compiles, which needs NVRTC but no GPU, and its cache survives crowds and damage."""

import subprocess
import sys

import pytest

from tensorsan import formats
from tensorsan._census import codes, kernel_code, nvrtc

FLOAT32 = kernel_code(formats.get("float32"))
# Between them these take every branch that depends on the format.
CASES = [
    ("float32", 0, 0),
    ("bfloat16", 0, 2),
    ("float8_e4m3fnuz", 0, 1),
    ("float8_e8m0fnu", 0, 0),
    ("float6_e2m3fn", codes.PACKED, 0),
    ("complex32", codes.NEGATED_IMAGINARY, 0),
    ("float64", codes.SWAPPED, 0),
    ("int4", codes.PACKED, 0),
]


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize(("name", "flags", "variant"), CASES)
def test_compiles(name, flags, variant, architecture):
    assert nvrtc.KERNEL_NAME in nvrtc.compile_kernel(kernel_code(formats.get(name)) | flags, variant, architecture)


def test_compiles_for_gpus_without_warp_reductions():
    assert nvrtc.KERNEL_NAME in nvrtc.compile_kernel(FLOAT32, 0, 75)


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
    assert nvrtc.KERNEL_NAME in nvrtc.cached_kernel(FLOAT32, 0, 90)
