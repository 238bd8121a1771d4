"""The census and `ts.check` on a GPU, beside the read ceiling and the checks that people write by hand.

Usage: python benchmarks/census_gpu.py        (needs PyTorch and CuPy)
"""

import contextlib
import statistics
import time
from functools import partial

import cupy
import numpy as np
import torch
from census_gpu_tools import can_fill, device_seconds, fill_with_normals, read_ceiling

import tensorsan as ts

BYTES = 2 << 30
MAIN_FORMATS = ["float32", "bfloat16", "float8_e4m3fn"]

# rocBLAS's method: one thread a value, and three flags.
THREE_FLAGS = """
extern "C" __global__ void flags(const LANE* data, int* found) {
    const unsigned size = data[blockIdx.x * 256ll + threadIdx.x] << (33 - 8 * sizeof(LANE));
    if (!found[0] && size == 0) found[0] = 1;
    if (!found[1] && size > 0xff000000) found[1] = 1;
    if (!found[2] && size == 0xff000000) found[2] = 1;
}"""


def census_seconds(x, head_start=1_000_000):
    # With subnormals abnormal, even formats that have no NaN are read.
    seconds = device_seconds(lambda: ts.check(x, mode="subnormal", defer=True), 7, head_start)
    with contextlib.suppress(ts.NumericsError):
        ts.flush()
    return seconds


def view(data, name, shape, **options):
    return ts.View(data.data_ptr(), name, shape, device="cuda", stream=0, **options)


def every_format(data, ceiling):
    print(f"\n{'GB/s':<22}{'row-major':>14}{'axes permuted':>16}")
    for format in filter(can_fill, ts.formats.FORMATS):
        fill_with_normals(data, format.name)
        size, width = BYTES * 8 // format.bits, format.bits // 8
        layouts = [view(data, format, size)]
        if width:
            strides = [stride * width for stride in (1 << 16, 1, 1 << 10, 1 << 4)]
            layouts.append(view(data, format, (size >> 16, 16, 64, 64), byte_strides=strides))
        print(f"{format.name:<22}" + "".join(figure(BYTES, census_seconds(each), ceiling) for each in layouts))


def figure(size, seconds, ceiling):
    return f"{size / seconds / 1e9:7,.0f} {size / seconds / ceiling:7.1%}"


def gradients(x, width, layers):
    """The shapes of GPT-2's parameters, each starting on a multiple of 512 bytes as an allocator would have it."""
    block = [3 * width * width, 3 * width, width * width, *[4 * width * width] * 2, 4 * width, *[width] * 6]
    sizes = [50257 * width, 1024 * width, *block * layers, width, width]
    starts = np.cumsum([0, *(ts.layout.align_up(size, 512) for size in sizes)]).tolist()
    return [x[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def layouts(x):
    """Yield a name, something to check, and how many values of it are needed."""
    for m, ld in ((4000, 4096), (4001, 4099), (100, 128)):
        yield f"rows of {m} in {ld}", ts.blas.matrix(x, m, x.numel() // ld, ld), m * (x.numel() // ld)
    matrices = [x.view(512, -1)[i] for i in np.random.default_rng(0).permutation(512)]
    table = torch.tensor([matrix.data_ptr() for matrix in matrices], device="cuda")
    n = matrices[0].numel() // 1024
    yield "512 pointers, on the host", ts.blas.matrix(matrices, 1024, n, 1024), x.numel()
    yield "512 pointers, on the device", ts.blas.matrix(table, 1024, n, 1024, points_to=x.dtype), x.numel()
    for name, tensors in [("GPT-2 355M", gradients(x, 1024, 24)), ("GPT-2 124M", gradients(x, 768, 12))]:
        yield f"{len(tensors)} gradients, {name}", tensors, sum(tensor.numel() for tensor in tensors)


def the_same_counts(x):
    size, finite = x.float().abs(), x.float().isfinite()
    classes = size.isnan(), x.float() == torch.inf, x.float() == -torch.inf, size == 0, size < torch.finfo(x.dtype).tiny
    return [each.sum() for each in classes], torch.where(finite, size, 0).max()


def peers(x):
    yield "the same counts, torch.compile", partial(torch.compile(the_same_counts, dynamic=False), x)
    yield (
        "isfinite().all(), torch.compile",
        partial(torch.compile(lambda x: x.float().isfinite().all(), dynamic=False), x),
    )
    if x.itemsize > 1:
        lane = {2: "unsigned short", 4: "unsigned"}[x.itemsize]
        kernel = cupy.RawKernel(THREE_FLAGS.replace("LANE", lane), "flags")
        arguments = np.uint64(x.data_ptr()), cupy.zeros(3, "int32")
        yield "rocBLAS's method, rewritten", lambda: kernel((x.numel() // 256,), (256,), arguments)
        yield "x.isfinite().all()", lambda: x.isfinite().all()
        yield "x.sum().isfinite()", lambda: x.sum().isfinite()


def main_formats(data, ceiling):
    rows = {}
    for name in MAIN_FORMATS:
        fill_with_normals(data, name)
        x = data.view(getattr(torch, name))
        measured = [("ts.check", BYTES, census_seconds(x))]
        measured += [(label, BYTES, device_seconds(work, 5)) for label, work in peers(x)]
        measured += [(label, size * x.itemsize, census_seconds(each, 12_000_000)) for label, each, size in layouts(x)]
        data.fill_(255)
        measured.append(("every value NaN", BYTES, census_seconds(x)))
        measured.append(("every value NaN, transposed", BYTES, census_seconds(x.view(-1, 4096).T)))
        for label, size, seconds in measured:
            rows.setdefault(label, {})[name] = figure(size, seconds, ceiling)
    print(f"\n{'GB/s of the bytes needed':<34}" + "".join(f"{name:>15}" for name in MAIN_FORMATS))
    for label, figures in rows.items():
        print(f"{label:<34}" + "".join(figures.get(name, "-").rjust(15) for name in MAIN_FORMATS))


def host_time(data):
    x = torch.randn(1024, device="cuda")
    fill_with_normals(data, "bfloat16")
    many = gradients(data.view(torch.bfloat16), 1024, 24)
    print("\nHost time, us")
    for label, work, number in [
        ("ts.check(x)", lambda: ts.check(x), 200),
        ("ts.check(x, defer=True)", lambda: ts.check(x, defer=True), 200),
        ("x.isfinite().all().item()", lambda: x.isfinite().all().item(), 200),
        ("x.sum().item()", lambda: x.sum().item(), 200),
        (f"ts.check({len(many)} gradients)", lambda: ts.check(many), 3),
        ("isfinite().all().item() on each", lambda: [each.isfinite().all().item() for each in many], 1),
    ]:
        times = []
        for _ in range(9):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(number):
                work()
            times.append((time.perf_counter() - start) / number)
        ts.flush()
        print(f"{label:<34}{statistics.median(times) * 1e6:10.1f}")


if __name__ == "__main__":
    data = torch.empty(BYTES, dtype=torch.uint8, device="cuda")
    fill_with_normals(data, "float32")
    ceiling = read_ceiling(data)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: read ceiling {ceiling / 1e9:,.0f} GB/s")
    every_format(data, ceiling)
    main_formats(data, ceiling)
    host_time(data)
