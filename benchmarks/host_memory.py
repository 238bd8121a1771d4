"""The resident memory of a traced loop at step 1,000 and at step 10,000.

python benchmarks/host_memory.py [--device cuda]
"""

import argparse

import psutil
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    for training in (True, False):
        early, late = resident_at((1_000, 10_000), device, training)
        name = "training" if training else "inference"
        print(f"{name:<10}{device}: {early:.1f} MiB at step 1,000, {late:.1f} MiB at step 10,000 ({late - early:+.2f})")


if __name__ == "__main__":
    main()
