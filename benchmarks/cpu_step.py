"""A training step of small CPU ops, where the cost of each op shows: plain, traced, and under `detect_anomaly`.

python benchmarks/cpu_step.py [--rounds 15]
"""

import argparse
import contextlib
import os
import statistics
import time
import warnings
from unittest import mock

import torch

import tensorsan as ts

STEPS = 50


@contextlib.contextmanager
def traced(hook):
    with mock.patch.dict(os.environ, TENSORSAN_HOOK=hook), ts.trace() as trace:
        yield
    if trace.report.verdict != "clean":
        raise SystemExit(f"the traced step was not clean: {trace.report}")


WATCHERS = {
    "plain": contextlib.nullcontext,
    "tensorsan": lambda: traced("native"),
    "tensorsan in Python": lambda: traced("python"),
    "detect_anomaly": torch.autograd.detect_anomaly,
}


def make_step():
    """A 20-layer MLP of width 32, with Adam."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(part for _ in range(20) for part in (torch.nn.Linear(32, 32), torch.nn.Tanh())))
    optimizer = torch.optim.Adam(model.parameters())
    x, y = torch.randn(16, 32), torch.randn(16, 32)

    def step():
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(step, watcher):
    with watcher():
        # The warm-up is called from the same line, as in a training loop: the tracer learns each new stack once.
        for index in range(2 + STEPS):
            if index == 2:
                start = time.process_time()
            step()
        return (time.process_time() - start) / STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    step = make_step()
    times = [[measure(step, watcher) for watcher in WATCHERS.values()] for _ in range(rounds)]
    print(f"torch {torch.__version__}")
    for column, name in enumerate(WATCHERS):
        ratio = statistics.median(each[column] / each[0] for each in times)
        print(f"  {name:<22}{statistics.median(each[column] for each in times) * 1000:8.2f} ms {ratio:6.2f}x")


if __name__ == "__main__":
    main()
