"""A training step of small CPU ops, where the cost of each op shows: plain, traced, and under `detect_anomaly`.

python benchmarks/cpu_step.py [--rounds 15]
"""

import contextlib
import os
import statistics
import time
import warnings
from unittest import mock

import recording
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
    "traced": lambda: traced("native"),
    "in Python": lambda: traced("python"),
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
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    recorder = recording.Recorder(__file__, options.results, recording.cpu(1), "torch")
    step = make_step()
    times = [[measure(step, watcher) for watcher in WATCHERS.values()] for _ in range(options.rounds)]
    row = {"model": "20 layers of width 32", "plain": f"{statistics.median(each[0] for each in times) * 1000:.1f} ms"}
    for column, name in enumerate(list(WATCHERS)[1:], 1):
        row[name] = f"{statistics.median(each[column] / each[0] for each in times):.1f}"
    recorder.row("step", row)


if __name__ == "__main__":
    main()
