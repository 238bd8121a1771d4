"""The time to touch one row of a buffer, plain and traced, at two sizes that are ten times apart.

python benchmarks/indexed_write.py [--device cuda] [--rows 60000]
"""

import contextlib
import math
import time

import numpy as np
import recording
import torch
from torch import nn

import tensorsan as ts

WIDTH = 256


def zeros(rows):
    return torch.zeros(rows, WIDTH)


def nans(rows):
    return torch.full((rows, WIDTH), math.nan)


def from_numpy(rows):
    return torch.from_numpy(np.ones((rows, WIDTH), np.float32))


def embedding(rows):
    table = nn.Embedding.from_pretrained(torch.ones(rows, WIDTH), freeze=False, sparse=True)
    return table, torch.optim.SGD(table.parameters(), 0.1)


def write_and_sample(buffer, at, row):
    buffer[at] = row
    buffer[at].sum()


def sparse_step(state, at, row):
    table, optimizer = state
    table(at).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


WORK = {
    "b[index] = x": (zeros, lambda b, at, row: b.__setitem__(at, row)),
    "index_copy_": (zeros, lambda b, at, row: b.index_copy_(0, at, row)),
    "index_add_": (zeros, lambda b, at, row: b.index_add_(0, at, row)),
    "scatter_": (zeros, lambda b, at, row: b.scatter_(0, at.expand(1, WIDTH), row)),
    "NaN-filled: write, sample": (nans, write_and_sample),
    "from_numpy: sample": (from_numpy, lambda b, at, row: b[at.cpu()].sum()),
    "sparse embedding step": (embedding, sparse_step),
}


def microseconds(make, step, rows, device, traced, steps=50):
    """The best of five rounds. The first also counts the buffer once."""
    best = math.inf
    with ts.trace() if traced else contextlib.nullcontext():
        with torch.device(device):
            arguments = make(rows), torch.zeros(1, dtype=torch.long), torch.ones(1, WIDTH)
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(steps):
                step(*arguments)
            if device == "cuda":
                torch.cuda.synchronize()
            best = min(best, time.perf_counter() - start)
    return best / steps * 1e6


def main():
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rows", type=int, default=60_000, help="of the smaller buffer")
    options = parser.parse_args()
    sizes = options.rows, 10 * options.rows
    recorder = recording.Recorder(__file__, options.results, recording.torch_device(options.device), "torch")
    plain, traced, growth = [], [], []
    print("µs, plain and then traced, for the smaller buffer and the larger")
    for name, work in WORK.items():
        times = [microseconds(*work, rows, options.device, watched) for watched in (False, True) for rows in sizes]
        print(f"  {name:<28}", *(f"{each:8.0f}" for each in times), flush=True)
        growth.append(times[3] / times[2])
        if work[0] is zeros:
            plain += [each / 1000 for each in times[:2]]
            traced += [each / 1000 for each in times[2:]]
    small, large = (f"{rows * WIDTH * 4 >> 20} MiB" for rows in sizes)
    row = {
        "buffers": f"{small} and {large}, {options.device}",
        "a plain write, ms": recording.span(plain, ".2f"),
        "a traced write, ms": recording.span(traced, ".2f"),
        "traced, the larger to the smaller": recording.span(growth, ".2f"),
    }
    recorder.row("row", row)


if __name__ == "__main__":
    main()
