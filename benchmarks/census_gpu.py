"""The census and `ts.check` on a GPU, beside the read ceiling and the checks that people write by hand.

Usage: python benchmarks/census_gpu.py        (needs PyTorch and CuPy)
"""

import collections
import contextlib
import statistics
import time
from functools import partial

import cupy
import numpy as np
import recording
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


def group_of(format):
    if format.bits >= 8:
        return "each of 8 bits or more: floats, complex, integers, bool"
    if format.is_float:
        return f"packed FP{format.bits}"
    return "packed integers of 1 bit" if format.bits == 1 else "packed integers of 4 and 2 bits"


def every_format(recorder, data, ceiling):
    groups = collections.defaultdict(lambda: {"row-major": [], "four axes permuted": []})
    for format in filter(can_fill, ts.formats.FORMATS):
        fill_with_normals(data, format.name)
        size, width = BYTES * 8 // format.bits, format.bits // 8
        layouts = {"row-major": view(data, format, size)}
        if width:
            strides = [stride * width for stride in (1 << 16, 1, 1 << 10, 1 << 4)]
            layouts["four axes permuted"] = view(data, format, (size >> 16, 16, 64, 64), byte_strides=strides)
        shares = {layout: BYTES / census_seconds(each) / ceiling for layout, each in layouts.items()}
        print(f"  {format.name:<22}", *(f"{share:7.1%}" for share in shares.values()))
        for layout, share in shares.items():
            groups[group_of(format)][layout].append(share)
    for group, shares in groups.items():
        spans = {layout: recording.span(each, ".1%") for layout, each in shares.items()}
        recorder.row("formats", {"formats": group} | spans)


def gradients(x, width, layers):
    """The shapes of GPT-2's parameters, each starting on a multiple of 512 bytes as an allocator would have it."""
    block = [3 * width * width, 3 * width, width * width, *[4 * width * width] * 2, 4 * width, *[width] * 6]
    sizes = [50257 * width, 1024 * width, *block * layers, width, width]
    starts = np.cumsum([0, *(ts.layout.align_up(size, 512) for size in sizes)]).tolist()
    return [x[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def layouts(x):
    """Yield a name, something to check, and how many values of it are needed."""
    for m, ld in ((4000, 4096), (4001, 4099), (100, 128)):
        yield f"rows of {m:,} values, {ld:,} apart", ts.blas.matrix(x, m, x.numel() // ld, ld), m * (x.numel() // ld)
    matrices = [x.view(512, -1)[i] for i in np.random.default_rng(0).permutation(512)]
    table = torch.tensor([matrix.data_ptr() for matrix in matrices], device="cuda")
    n = matrices[0].numel() // 1024
    yield "512 matrices, in a list", ts.blas.matrix(matrices, 1024, n, 1024), x.numel()
    yield (
        "512 matrices, through pointers on the device",
        ts.blas.matrix(table, 1024, n, 1024, points_to=x.dtype),
        x.numel(),
    )
    for name, tensors in [("GPT-2 355M", gradients(x, 1024, 24)), ("GPT-2 124M", gradients(x, 768, 12))]:
        yield f"the {len(tensors)} gradients of {name}", tensors, sum(tensor.numel() for tensor in tensors)


def the_same_counts(x):
    size, finite = x.float().abs(), x.float().isfinite()
    classes = size.isnan(), x.float() == torch.inf, x.float() == -torch.inf, size == 0, size < torch.finfo(x.dtype).tiny
    return [each.sum() for each in classes], torch.where(finite, size, 0).max()


def peers(x):
    yield "the same counts through `torch.compile`", partial(torch.compile(the_same_counts, dynamic=False), x)
    yield (
        "`isfinite().all()` through `torch.compile`: one bit",
        partial(torch.compile(lambda x: x.float().isfinite().all(), dynamic=False), x),
    )
    if x.itemsize > 1:
        lane = {2: "unsigned short", 4: "unsigned"}[x.itemsize]
        kernel = cupy.RawKernel(THREE_FLAGS.replace("LANE", lane), "flags")
        arguments = np.uint64(x.data_ptr()), cupy.zeros(3, "int32")
        yield "rocBLAS's method, rewritten: three flags", lambda: kernel((x.numel() // 256,), (256,), arguments)
        yield "`x.isfinite().all()`", lambda: x.isfinite().all()
        yield "`x.sum().isfinite()`: one bit, wrong if the sum overflows", lambda: x.sum().isfinite()


def main_formats(recorder, data, ceiling):
    by_tool, by_layout = (collections.defaultdict(lambda: dict.fromkeys(MAIN_FORMATS, "")) for _ in range(2))
    for name in MAIN_FORMATS:
        fill_with_normals(data, name)
        x = data.view(getattr(torch, name))
        times = {"`ts.check`": census_seconds(x)} | {label: device_seconds(work, 5) for label, work in peers(x)}
        for label, seconds in times.items():
            by_tool[label][name] = f"{BYTES / seconds / 1e9:,.0f} ({BYTES / seconds / ceiling:.0%})"
        speeds = {label: size * x.itemsize / census_seconds(each, 12_000_000) for label, each, size in layouts(x)}
        data.fill_(255)
        speeds["every value NaN"] = BYTES / census_seconds(x)
        speeds["every value NaN, transposed"] = BYTES / census_seconds(x.view(-1, 4096).T)
        for label, speed in speeds.items():
            by_layout[label][name] = f"{speed / ceiling:.1%}"
    recorder.row("peers", {"GB/s": "the read ceiling"} | dict.fromkeys(MAIN_FORMATS, f"{ceiling / 1e9:,.0f}"))
    for label, figures in by_tool.items():
        recorder.row("peers", {"GB/s": label} | figures)
    for label, figures in by_layout.items():
        recorder.row("layouts", {"`ts.check` on": label} | figures)


def host_time(recorder, data):
    x = torch.randn(1024, device="cuda")
    fill_with_normals(data, "bfloat16")
    many = gradients(data.view(torch.bfloat16), 1024, 24)
    for label, work, number in [
        ("`ts.check(x)`, 1,024 values", lambda: ts.check(x), 200),
        ("`ts.check(x, defer=True)`", lambda: ts.check(x, defer=True), 200),
        ("`x.isfinite().all().item()`", lambda: x.isfinite().all().item(), 200),
        ("`x.sum().item()`", lambda: x.sum().item(), 200),
        (f"`ts.check` of {len(many)} bfloat16 gradients", lambda: ts.check(many), 3),
        ("`isfinite().all().item()` on each of them", lambda: [each.isfinite().all().item() for each in many], 1),
    ]:
        times = []
        for _ in range(9):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(number):
                work()
            times.append((time.perf_counter() - start) / number)
        ts.flush()
        recorder.row("host", {"call": label, "µs": f"{statistics.median(times) * 1e6:,.1f}"})


def main():
    options = recording.argument_parser(__doc__).parse_args()
    recorder = recording.Recorder(__file__, options.results, recording.torch_device(), "torch")
    data = torch.empty(BYTES, dtype=torch.uint8, device="cuda")
    fill_with_normals(data, "float32")
    ceiling = read_ceiling(data)
    every_format(recorder, data, ceiling)
    main_formats(recorder, data, ceiling)
    host_time(recorder, data)


if __name__ == "__main__":
    main()
