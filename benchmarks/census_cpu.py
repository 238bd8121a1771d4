"""The census and `ts.check` on the CPU, beside the read ceiling and the checks that people write by hand.

Usage: python benchmarks/census_cpu.py [--rounds 3]
"""

import argparse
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
import torch

import tensorsan as ts
from tensorsan._census import cpu

BYTES = 1 << 30
FORMATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "complex64", "int8"]
PEERS_FORMATS = ["float32", "bfloat16", "float8_e4m3fn"]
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


def bandwidth(rounds):
    reader, memory, cores = compile_reader(), np.empty(BYTES, np.uint8), cpu.thread_limit()
    columns = f"{'ceiling':>9}{'census':>14}{'check':>14}"
    print(f"\n{'':20}{'one core':^37}{f'{cores} cores':^37}\n{f'{BYTES >> 20} MiB, GB/s':<20}{columns * 2}   peers")
    for name in FORMATS:
        piece = normals(name, 1 << 18)
        array = memory.view(piece.dtype)
        array.reshape(-1, piece.size)[:] = piece
        # A check of integers reads nothing.
        ours = [partial(call, array) for call in ([ts.census] if "int" in name else [ts.census, ts.check])]
        row = f"{name:<20}"
        for threads, turns in ((1, rounds), (cores, 4 * rounds)):
            cpu.limit_threads(threads)
            reads = [partial(reader, memory.ctypes.data, BYTES, threads, *ahead) for ahead in PREFETCHES]
            times = in_turns(ours + reads, turns)
            read = min(times[len(ours) :])
            shares = "".join(f"{BYTES / own / 1e9:7.1f} ({read / own:4.0%})" for own in times[: len(ours)])
            row += f"{BYTES / read / 1e9:9.1f}{shares:<28}"
        print(row + (peers(array[: array.size // 8]) if name in PEERS_FORMATS else ""))


def peers(array):
    text = f"   np.isfinite {array.nbytes / seconds(lambda: np.isfinite(array).all(), 2) / 1e9:.1f}"
    if array.itemsize == 1:
        return text
    tensor = torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
    return f"{text}, torch.isfinite {array.nbytes / seconds(lambda: tensor.isfinite().all(), 2) / 1e9:.1f}"


def against_numpy(rounds):
    sizes = [100_000, 1_000_000, 10_000_000]
    print(f"\nts.check / np.isfinite(x).all(), us{sizes[0]:>9,}" + "".join(f"{size:>20,}" for size in sizes[1:]))
    for name in ("float64", "float32", "float16", "bfloat16", "complex64", "complex128"):
        row = f"{name:<24}"
        for size in sizes:
            x, number = np.resize(normals(name, sizes[0]), size), max(2_000_000 // size, 1)
            works = [lambda x=x: ts.check(x), lambda x=x: np.isfinite(x).all()]
            ours, theirs = in_turns(works, 4 * rounds, number) * 1e6
            row += f"{f'{ours:.1f} / {theirs:.1f}':>20}"
        print(row)


def small():
    names = {"ts": ts, "np": np, "x": np.ones(16, np.float32), "t": torch.ones(16)}
    print("\n16 float32 values, us")

    def show(statement, label=""):
        best = min(timeit.repeat(statement, globals=names, repeat=50, number=500)) / 500
        print(f"{label or statement:<34}{best * 1e6:6.2f}")

    for statement in ("ts.check(x)", "ts.check(t)", "np.isfinite(x).all()", "t.isfinite().all().item()"):
        show(statement)
    os.environ["TENSORSAN_CHECK"] = "off"
    show("ts.check(x)", "ts.check(x), mode off")
    del os.environ["TENSORSAN_CHECK"]


def imports():
    print("\nWhole process, ms")
    for program in ("import numpy, ml_dtypes", "import tensorsan", "import tensorsan; tensorsan.check(1.0)"):
        times = []
        for _ in range(5):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", program], check=True)
            times.append(time.perf_counter() - start)
        print(f"{program:<42}{statistics.median(times) * 1e3:6.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(f"{cpu.instruction_sets()[0]}, NumPy {np.__version__}, PyTorch {torch.__version__}")
    bandwidth(rounds)
    against_numpy(rounds)
    small()
    imports()
