"""The sketch kernels, beside the census and the read ceiling.

Usage: python benchmarks/sketch.py [--device cuda]        (needs PyTorch; on a GPU, CuPy too)
"""

import collections
import time
from collections.abc import Callable, Iterator
from functools import partial

import recording
import torch
from census_cpu import PREFETCHES, compile_reader, seconds

from tensorsan import formats
from tensorsan._census import cpu, cuda, kernel_code
from tensorsan._census.sketch import Sketcher

MAIN_FORMATS = [torch.bfloat16, torch.float32]
OTHER_FORMATS = [torch.float64, torch.float16, torch.float8_e4m3fn, torch.int64]
CONTIGUOUS = "the sketch, contiguous"


def cases(memory: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    for dtype in MAIN_FORMATS + OTHER_FORMATS:
        x = memory.view(dtype)
        x.view(-1, 1 << 22).copy_((4 * torch.randn(1 << 22)).to(dtype).to(x.device))
        yield CONTIGUOUS, x
        if dtype in MAIN_FORMATS:
            yield "(batch, heads, length, 64), transposed", x.view(-1, 1024, 16, 64).transpose(1, 2)
            yield "a transposed matrix", x.view(-1, 4096).T
            yield "channels last", x.view(-1, 64, 64, 256).permute(0, 3, 1, 2)
            yield "starting one value past an aligned address", x[1:]
            yield "only 32 MiB", x[: (32 << 20) // x.itemsize]
            x.view(-1, 1024, 1024).masked_fill_(torch.ones(1024, 1024, device=x.device).triu(1).bool(), -torch.inf)
            yield "half the values -Inf, as in a causal mask", x


def name_of(x: torch.Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def sketch_of(x: torch.Tensor, sketcher: Sketcher) -> Callable[[], int]:
    return partial(sketcher.add_strided, x.data_ptr(), name_of(x), x.shape, x.stride(), x.get_device(), 0)


def census_of(x: torch.Tensor) -> Callable[[], object]:
    request = x.data_ptr(), kernel_code(formats.get(x.dtype)), tuple(x.shape), x.stride()
    return partial(cuda.Queue(0).put, *request, 0) if x.is_cuda else partial(cpu.count, *request)


def bandwidth(
    recorder: recording.Recorder, memory: torch.Tensor, measure: Callable[[Callable[[], object]], float], ceiling: float
) -> None:
    def figure(speed: float) -> str:
        return f"{speed / 1e9:,.{0 if memory.is_cuda else 1}f}"

    device, rows = memory.device.type, collections.defaultdict(dict)
    for layout, x in cases(memory):
        speed = figure(x.nbytes / measure(sketch_of(x, Sketcher())))
        if x.dtype in OTHER_FORMATS:
            recorder.row(f"formats-{device}", {"format": name_of(x), "GB/s, contiguous": speed})
            continue
        if layout == CONTIGUOUS:
            rows["the read ceiling"][name_of(x)] = figure(ceiling)
            rows["the census, contiguous"][name_of(x)] = figure(x.nbytes / measure(census_of(x)))
        rows[layout][name_of(x)] = speed
    for label, speeds in rows.items():
        recorder.row(f"layouts-{device}", {"GB/s": label} | speeds)


def host_seconds(x: torch.Tensor) -> float:
    """In bursts that fit the driver's queue, so that the host never waits for the GPU."""
    sketcher, bursts = Sketcher(), []
    add = sketch_of(x, sketcher)
    for _ in range(41):
        began = time.perf_counter()
        slots = [add() for _ in range(500)]
        bursts.append((time.perf_counter() - began) / len(slots))
        sketcher.get(slots[-1])
    return sorted(bursts)[20]


def main() -> None:
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    device, on_gpu = options.device, ""
    hardware = recording.torch_device() if device == "cuda" else f"{recording.cpu(1)} ({cpu.instruction_sets()[0]})"
    recorder = recording.Recorder(__file__, options.results, hardware, "torch")
    memory = torch.ones(2 << 30 if device == "cuda" else 256 << 20, dtype=torch.uint8, device=device)
    tiny = torch.randn(2, 2, 8, device=device)
    if device == "cuda":
        from census_gpu_tools import device_seconds, read_ceiling

        bandwidth(recorder, memory, device_seconds, read_ceiling(memory.random_(0, 256)))
        add = sketch_of(tiny, Sketcher())
        on_gpu = f"{device_seconds(lambda: [add() for _ in range(200)], head_start=5_000_000) / 200 * 1e6:.1f}"
    else:
        cpu.limit_threads(1)
        read = partial(compile_reader(), memory.data_ptr(), memory.nbytes, 1)
        ceiling = memory.nbytes / min(seconds(partial(read, *ahead)) for ahead in PREFETCHES)
        bandwidth(recorder, memory, seconds, ceiling)
    recorder.row(
        "small", {"device": device, "µs of the host": f"{host_seconds(tiny) * 1e6:.1f}", "µs of the GPU": on_gpu}
    )


if __name__ == "__main__":
    main()
