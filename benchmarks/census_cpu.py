"""The census and `ts.check` on the CPU, beside the read ceiling and the checks that people write by hand.

Usage: python benchmarks/census_cpu.py [--rounds 3]
"""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import recording
import torch

import tensorsan as ts
from tensorsan._census import cpu

BYTES = 1 << 30
FORMATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "complex64", "int8"]
PEERS_FORMATS = ["float32", "bfloat16", "float8_e4m3fn"]
CORES = "one core", "all cores"
# The ceiling gets the best of these distances of prefetch, to L1 and to L2.
PREFETCHES = [(0, 0), (1024, 0), (2048, 0), (4096, 0), (4096, 16384)]

READ = """
#include <atomic>
#include <thread>
#include <vector>
typedef unsigned long Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__), aligned(1)));
extern "C" unsigned long xor_all(const char* data, long bytes, int threads, long ahead, long far_ahead) {
    std::atomic<long> next{0};
    std::atomic<unsigned long> all{0};
    auto work = [&] {
        Vector bits{};
        for (long begin; (begin = next.fetch_add(1 << 21)) < bytes;)
            for (const char* at = data + begin; at < data + begin + (1 << 21); at += 64) {
                if (ahead) __builtin_prefetch(at + ahead);
                if (far_ahead) __builtin_prefetch(at + far_ahead, 0, 2);
                for (int i = 0; i < 64; i += sizeof bits) bits ^= *(const Vector*)(at + i);
            }
        for (int i = 0; i < sizeof bits / 8; ++i) all ^= bits[i];
    };
    std::vector<std::thread> helpers;
    for (int i = 1; i < threads; ++i) helpers.emplace_back(work);
    work();
    for (auto& helper : helpers) helper.join();
    return all;
}"""


def seconds(work, repeats=3, number=1):
    return min(timeit.repeat(work, repeat=repeats, number=number)) / number


def compile_reader():
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "read.so")
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-pthread", "-xc++", "-", "-o", library]
        subprocess.run(["c++", *flags], input=READ, text=True, check=True)
        reader = ctypes.CDLL(str(library)).xor_all
    reader.argtypes = ctypes.c_void_p, ctypes.c_long, ctypes.c_int, ctypes.c_long, ctypes.c_long
    return reader


def normals(name, count):
    return (np.random.default_rng(0).standard_normal(count) * 4).astype(getattr(ml_dtypes, name, name))


def in_turns(works, rounds, number=1):
    """The median seconds of each. They take turns, since a shared machine's speed drifts."""
    return np.median([[seconds(work, 1, number) for work in works] for _ in range(rounds)], axis=0)


def bandwidth(recorder, rounds):
    reader, memory, cores = compile_reader(), np.empty(BYTES, np.uint8), cpu.thread_limit()
    for name in FORMATS:
        piece = normals(name, 1 << 18)
        array = memory.view(piece.dtype)
        array.reshape(-1, piece.size)[:] = piece
        # A check of integers reads nothing.
        calls = ["census"] if "int" in name else ["census", "check"]
        ours = [partial(getattr(ts, call), array) for call in calls]
        row = {"format": name} | {f"`ts.{call}`, {on}": "" for call in ("check", "census") for on in CORES}
        for on, threads, turns in zip(CORES, (1, cores), (rounds, 4 * rounds), strict=True):
            cpu.limit_threads(threads)
            reads = [partial(reader, memory.ctypes.data, BYTES, threads, *ahead) for ahead in PREFETCHES]
            times = in_turns(ours + reads, turns)
            read = min(times[len(ours) :])
            for call, own in zip(calls, times, strict=False):
                row[f"`ts.{call}`, {on}"] = f"{BYTES / own / 1e9:.1f} ({read / own:.0%})"
        recorder.row("bandwidth", row | peers(array[: array.size // 8]))


def peers(array):
    def speed(work):
        return f"{array.nbytes / seconds(work, 2) / 1e9:.1f}"

    by_numpy = by_torch = ""
    if array.dtype.name in PEERS_FORMATS:
        by_numpy = speed(lambda: np.isfinite(array).all())
        if array.itemsize > 1:
            tensor = torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
            by_torch = speed(lambda: tensor.isfinite().all())
    return {"`np.isfinite(x).all()`": by_numpy, "`torch.isfinite(x).all()`": by_torch}


def against_numpy(recorder, rounds):
    sizes = [100_000, 1_000_000, 10_000_000]
    for name in ("float64", "float32", "float16", "bfloat16", "complex64", "complex128"):
        row = {"format": name}
        for size in sizes:
            x, number = np.resize(normals(name, sizes[0]), size), max(2_000_000 // size, 1)
            works = [lambda x=x: ts.check(x), lambda x=x: np.isfinite(x).all()]
            row[f"{size:,} values"] = " / ".join(map(recording.number, in_turns(works, 4 * rounds, number) * 1e6))
        recorder.row("against-numpy", row)


def small(recorder):
    names = {"ts": ts, "np": np, "x": np.ones(16, np.float32), "t": torch.ones(16)}

    def measure(statement, label=""):
        best = min(timeit.repeat(statement, globals=names, repeat=50, number=500)) / 500
        recorder.row("small", {"16 float32 values": label or f"`{statement}`", "µs": recording.number(best * 1e6)})

    measure("ts.check(x)", "`ts.check`, NumPy array")
    measure("ts.check(t)", "`ts.check`, PyTorch tensor")
    os.environ["TENSORSAN_CHECK"] = "off"
    measure("ts.check(x)", "`ts.check`, mode off")
    del os.environ["TENSORSAN_CHECK"]
    measure("np.isfinite(x).all()")
    measure("t.isfinite().all().item()")


def imports(recorder):
    programs = {
        "`import numpy, ml_dtypes`": "import numpy, ml_dtypes",
        "`import tensorsan`": "import tensorsan",
        "`import tensorsan` and a first check": "import tensorsan; tensorsan.check(1.0)",
    }
    for label, program in programs.items():
        times = []
        for _ in range(5):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", program], check=True)
            times.append(time.perf_counter() - start)
        recorder.row("imports", {"whole process": label, "ms": f"{statistics.median(times) * 1e3:,.0f}"})


def main():
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    hardware = f"{recording.cpu(cpu.thread_limit())} ({cpu.instruction_sets()[0]})"
    recorder = recording.Recorder(__file__, options.results, hardware, "numpy", "torch")
    bandwidth(recorder, options.rounds)
    against_numpy(recorder, options.rounds)
    small(recorder)
    imports(recorder)


if __name__ == "__main__":
    main()
