"""What is particular to the CPU kernel: threads, forks, 64-bit sizes, and sanitizers."""

import mmap
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsan as ts
from census.emulated_gpu import NATIVE
from census.oracle import expected, sample
from tensorsan._census import codes, cpu, kernel_code


@pytest.fixture
def four_threads():
    cpu.limit_threads(4)
    yield
    cpu.limit_threads(0)


@pytest.fixture(scope="module")
def large():
    array = np.ones((3000, 2000), np.float32)
    array[[2999, 1500, 17], [0, 700, 1998]] = np.nan, -np.inf, np.inf
    array[2000, 5:8] = 0, 1e-40, -7
    return array


def test_threads_merge_their_counts(four_threads, large):
    for each, first in [(large, (17, 1998)), (large.T, (0, 2999)), (large[::-1, :-1], (0, 0))]:
        assert ts.census(each) == ts.Census(each.size, 1, 1, 1, 1, 1, 0, 7.0, first, False)


def test_many_callers_at_once(four_threads, large):
    arrays = [sample("float16", 70_000 + seed, seed, 0.01) for seed in range(7)]
    wanted = [*(ts.Census(*expected(array)) for array in arrays), ts.census(large)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ts.census, [*arrays, large] * 20)) == wanted * 20


FORK = """
import os, threading, numpy as np, tensorsan as ts
x = np.ones(8_000_000, "f"); x[-1] = np.nan
def busy():
    while True:
        ts.check(x[:-1], defer=True)
threading.Thread(target=busy, daemon=True).start()
ts.check(x, "parent's", defer=True)
for _ in range(10):
    if not (child := os.fork()):
        ts.check(x[:-1], defer=True), ts.flush()
        os._exit(ts.census(x).first_bad != (x.size - 1,))
    assert os.waitpid(child, 0)[1] == 0
print("done", flush=True)
os._exit(0)
"""


def test_a_child_forked_in_the_middle_of_a_check_can_check():
    done = subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True, timeout=60)
    assert done.stdout == "done\n", done.stderr


def test_other_threads_run_meanwhile():
    # Overlapping rows: much to read, in little memory.
    rows = np.lib.stride_tricks.sliding_window_view(np.ones(60_000, np.float32), 30_000)
    counting, steps = threading.Thread(target=ts.census, args=(rows,)), 0
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # now only a thread that lets go of the GIL lets another run
    try:
        counting.start()
        steps += counting.is_alive()
        counting.join()
    finally:
        sys.setswitchinterval(interval)
    assert steps == 1


def test_more_than_2_to_the_32_values():
    # Untouched pages cost no memory.
    memory = mmap.mmap(-1, (1 << 32) + 4096, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory[-2] = 0x7F
    address, size = np.frombuffer(memory, np.uint8).ctypes.data, len(memory)
    census = ts.census(ts.View(address, "float8_e4m3fn", size, owner=memory))
    assert (census.nan, census.zero, census.first_bad) == (1, size - 1, (size - 2,))


@pytest.mark.parametrize(
    ("address", "shape", "strides", "complaint"),
    [
        (0, (2,), (1,), "null"),
        (64, (-1,), (1,), "negative"),
        (64, (2, 2), (1,), "differ"),
        (64, (3,), (1 << 62,), "overflow"),
        (64, (1 << 40, 1 << 40), (0, 0), "overflow"),
        (64, (1,) * 65, (1,) * 65, "64 axes"),
    ],
)
def test_the_kernel_refuses_what_cannot_be_memory(address, shape, strides, complaint):
    with pytest.raises(ValueError, match=complaint):
        cpu.count(address, kernel_code(ts.formats.get("float32")), shape, strides)


def test_a_bad_thread_count_is_named():
    program = [sys.executable, "-c", "import tensorsan; tensorsan.census"]
    done = subprocess.run(program, env={**os.environ, "TENSORSAN_THREADS": "all"}, capture_output=True, text=True)
    assert "TENSORSAN_THREADS is 'all'" in done.stderr


def test_clean_under_asan_and_ubsan(tmp_path):
    compiler = ["c++", "-std=c++17", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-I", NATIVE]
    flags = {"baseline": [], "avx2": ["-mavx2"], "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}
    x86 = os.uname().machine == "x86_64"
    objects = []
    for name in flags if x86 else ["baseline"]:
        for kernel in ("cpu_kernel", "sketch_cpu_kernel"):
            objects.append(tmp_path / f"{kernel}_{name}.o")
            options = [*flags[name], f"-DINSTRUCTION_SET={name}"]
            subprocess.run([*compiler, *options, "-c", NATIVE / f"{kernel}.cpp", "-o", objects[-1]], check=True)
    sources = [os.path.join(os.path.dirname(__file__), "sanitized.cpp")]
    sources += [NATIVE / name for name in ("cpu.cpp", "plan.cpp", "sketch_cpu.cpp")]
    program = tmp_path / "sanitized"
    subprocess.run([*compiler, *["-DTENSORSAN_X86"] * x86, *objects, *sources, "-pthread", "-o", program], check=True)
    plain = [kernel_code(format) for format in ts.formats.FORMATS]
    other = [kernel_code(each) | (codes.PACKED if each.bits < 8 else codes.SWAPPED) for each in ts.formats.FORMATS]
    quick = [code | codes.FIRST_BAD_ONLY for code in plain[:5]]
    done = subprocess.run([program, *map(str, plain + other + quick)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
