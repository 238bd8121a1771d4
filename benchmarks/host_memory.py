"""The resident memory of a traced loop at step 1,000 and at step 10,000.

python benchmarks/host_memory.py [--device cuda]
"""

import psutil
import recording
import torch
from torch import nn

import tensorsan as ts


def resident_at(steps, device, training):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3) if training else None
    sizes = []
    with ts.trace() as trace, torch.device(device), torch.set_grad_enabled(training):
        banned, carried = torch.arange(8) == 0, torch.full((8,), -torch.inf)
        for step in range(1, steps[-1] + 1):
            scores = model(torch.rand(8)).masked_fill(banned, -torch.inf)
            carried = carried + scores.detach()
            loss = scores.softmax(0).square().sum()
            if optimizer:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            if step in steps:
                sizes.append(psutil.Process().memory_info().rss / 2**20)
    if trace.report.verdict != "clean":
        raise SystemExit(f"the loop was not clean: {trace.report}")
    return sizes


def main():
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    recorder = recording.Recorder(__file__, options.results, recording.torch_device(options.device), "torch")
    row = {"device": options.device}
    for name, training in {"training": True, "inference, no optimizer": False}.items():
        early, late = resident_at((1_000, 10_000), options.device, training)
        row[name] = f"{late - early:.2f} MiB"
    recorder.row("growth", row)


if __name__ == "__main__":
    main()
