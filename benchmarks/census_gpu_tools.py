"""Timing on a GPU, its read ceiling, and realistic bytes in any format."""

import statistics

import cupy
import ml_dtypes
import numpy as np
import torch

from tensorsan import formats

_READ = cupy.RawKernel(
    """
extern "C" __global__ void read(const uint4* data, long long vectors, unsigned* sink) {
    unsigned bits = 0;
    for (long long i = blockIdx.x * 1024ll + threadIdx.x; i < vectors; i += gridDim.x * 1024ll) {
        uint4 loaded[4];
        for (int k = 0; k < 4; ++k) loaded[k] = __ldg(data + i + 256 * k);
        for (int k = 0; k < 4; ++k) bits ^= loaded[k].x ^ loaded[k].y ^ loaded[k].z ^ loaded[k].w;
    }
    if (bits == 0x9e3779b9) *sink = bits;
}""",
    "read",
)


def device_seconds(work, repeats=9, head_start=1_000_000):
    """Median time on the device. It is kept busy for `head_start` cycles first, so the host's share is left out."""
    work()
    times = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(head_start)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def read_ceiling(data):
    """Bytes a second of a kernel that only loads and XORs, at its best grid."""
    arguments = np.uint64(data.data_ptr()), np.int64(data.nbytes // 16384 * 1024), cupy.zeros(1, "uint32")
    sms = torch.cuda.get_device_properties().multi_processor_count
    times = [device_seconds(lambda n=n: _READ((n * sms,), (256,), arguments)) for n in (4, 8, 16, 32, 64)]
    return data.nbytes / min(times)


def can_fill(format):
    """Older releases of ml_dtypes lack a few formats."""
    return not format.name.startswith("float8") or hasattr(ml_dtypes, format.name)


def fill_with_normals(data, name):
    """Fill a byte tensor with random normals in a format; integers and packed formats get random bits."""
    format, random = formats.get(name), np.random.default_rng(0)
    if not format.is_float or format.bits < 8:
        data.random_(0, 2 if name == "bool" else 256)
        return
    part = {"complex128": "float64", "complex64": "float32", "complex32": "float16", "bcomplex32": "bfloat16"}
    dtype = np.dtype(getattr(ml_dtypes, part.get(name, name), part.get(name, name)))
    values = random.standard_normal((1 << 22) // dtype.itemsize)
    piece = torch.from_numpy((values if format.signed else np.abs(values)).astype(dtype).view(np.uint8))
    data.view(-1, 1 << 22).copy_(piece.cuda())
