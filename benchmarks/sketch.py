"""The sketch kernels, beside the census and the read ceiling.

Usage: python benchmarks/sketch.py [--device cuda]        (needs PyTorch; on a GPU, CuPy too)
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from census_cpu import PREFETCHES, compile_reader, seconds

from tensorsan import formats
from tensorsan._census import cpu, cuda, kernel_code
from tensorsan._census.sketch import Sketcher

MAIN_FORMATS = [torch.bfloat16, torch.float32]
OTHER_FORMATS = [torch.float64, torch.float16, torch.float8_e4m3fn, torch.int64]


def cases(memory: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    for dtype in MAIN_FORMATS + OTHER_FORMATS:
        x = memory.view(dtype)
        x.view(-1, 1 << 22).copy_((4 * torch.randn(1 << 22)).to(dtype).to(x.device))
        yield "contiguous", x
        if dtype in MAIN_FORMATS:
            yield "heads transposed", x.view(-1, 1024, 16, 64).transpose(1, 2)
            yield "matrix transposed", x.view(-1, 4096).T
            yield "channels last", x.view(-1, 64, 64, 256).permute(0, 3, 1, 2)
            yield "misaligned", x[1:]
            yield "32 MiB", x[: (32 << 20) // x.itemsize]
            x.view(-1, 1024, 1024).masked_fill_(torch.ones(1024, 1024, device=x.device).triu(1).bool(), -torch.inf)
            yield "causal mask", x


def name_of(x: torch.Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def sketch_of(x: torch.Tensor, sketcher: Sketcher) -> Callable[[], int]:
    return partial(sketcher.add_strided, x.data_ptr(), name_of(x), x.shape, x.stride(), x.get_device(), 0)


def census_of(x: torch.Tensor) -> Callable[[], object]:
    request = x.data_ptr(), kernel_code(formats.get(x.dtype)), tuple(x.shape), x.stride()
    return partial(cuda.Queue(0).put, *request, 0) if x.is_cuda else partial(cpu.count, *request)


def bandwidth(memory: torch.Tensor, measure: Callable[[Callable[[], object]], float], ceiling: float) -> None:
    print(
        f"{memory.nbytes >> 20} MiB; read ceiling {ceiling / 1e9:,.1f} GB/s\n{'GB/s':<34}{'sketch':>15}{'census':>15}"
    )
    for layout, x in cases(memory):
        speeds = [x.nbytes / measure(work) for work in (sketch_of(x, Sketcher()), census_of(x))]
        print(f"{name_of(x):<15}{layout:<19}" + "".join(f"{s / 1e9:9,.1f} {s / ceiling:5.0%}" for s in speeds))


def host_cost(device: str) -> None:
    """In bursts that fit the driver's queue, so that the host never waits for the GPU."""
    tiny = torch.randn(2, 2, 8, device=device)
    for layout, x in (("contiguous", tiny), ("transposed", tiny.transpose(0, 1))):
        sketcher, bursts = Sketcher(), []
        add = sketch_of(x, sketcher)
        for _ in range(41):
            began = time.perf_counter()
            slots = [add() for _ in range(500)]
            bursts.append((time.perf_counter() - began) / len(slots))
            sketcher.get(slots[-1])
        print(f"add_strided of 32 values, {layout}: {sorted(bursts)[20] * 1e6:.2f} us on the host")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    memory = torch.ones(2 << 30 if device == "cuda" else 256 << 20, dtype=torch.uint8, device=device)
    if device == "cuda":
        from census_gpu_tools import device_seconds, read_ceiling

        print(torch.cuda.get_device_name())
        bandwidth(memory, device_seconds, read_ceiling(memory.random_(0, 256)))
        add = sketch_of(torch.randn(32, device=device), Sketcher())
        each = device_seconds(lambda: [add() for _ in range(200)], head_start=5_000_000) / 200
        print(f"add_strided of 32 values: {each * 1e6:.2f} us on the GPU")
    else:
        cpu.limit_threads(1)
        read = partial(compile_reader(), memory.data_ptr(), memory.nbytes, 1)
        bandwidth(memory, seconds, memory.nbytes / min(seconds(partial(read, *ahead)) for ahead in PREFETCHES))
    host_cost(device)


if __name__ == "__main__":
    main()
