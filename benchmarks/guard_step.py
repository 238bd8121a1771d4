"""A training step on a GPU: plain, guarded, and under the checks that people write by hand, interleaved in one run.

python benchmarks/guard_step.py [--workloads gpt2 llama launch-bound compiled-llama] [--seconds 20]
"""

import argparse
import collections
import random
import statistics
import time
import warnings

import torch
import transformers
from training_step import WORKLOADS, outside_allocator

import tensorsan as ts

COMPILED = "compiled-"
STEPS_A_TURN = 4


def foreach_norm(weights):
    """The cheapest check by hand. It names nothing."""
    norms = torch._foreach_norm([weight.grad for weight in weights])
    assert torch.stack(norms).sum().isfinite().item()


def each_gradient(weights):
    assert all(weight.grad.isfinite().all().item() for weight in weights)


def make_steps(workload, fused):
    config, dtype, batch, length = WORKLOADS[workload.removeprefix(COMPILED)]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
        ids = torch.randint(config.vocab_size, (batch, length))
    if workload.startswith(COMPILED):
        model.config.use_cache = False
        for layer in model.model.layers:
            layer.compile()
    weights = list(model.parameters())

    def make_step(optimizer, check=None):
        def step(ids):
            with torch.autocast("cuda", torch.bfloat16, enabled=dtype is torch.float32):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            if check:
                check(weights)
            optimizer.step()
            optimizer.zero_grad()

        return step

    # The guard's hooks stay on its optimizer, so the others get a twin with the same state.
    plain, hooked = (torch.optim.AdamW(weights, lr=1e-5, fused=fused) for _ in range(2))
    hooked.state = plain.state
    steps = {
        "plain": make_step(plain),
        "ts.guard": ts.guard(model, hooked)(make_step(hooked)),
        "foreach norm, one wait": make_step(plain, foreach_norm),
        "each gradient": make_step(plain, each_gradient),
    }
    return steps, ids, sum(buffer.nbytes for buffer in model.buffers())


def measure(step, ids):
    """Seconds a step, and the peak of PyTorch's allocations. Events time steps that follow each other, as in a loop."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    step(ids)
    start.record()
    for _ in range(STEPS_A_TURN):
        step(ids)
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000 / STEPS_A_TURN, torch.cuda.max_memory_allocated()


def run(workload, seconds, fused):
    steps, ids, buffer_bytes = make_steps(workload, fused)
    for name in steps.keys() - {"ts.guard"}:
        measure(steps[name], ids)
    plain_peak, outside = measure(steps["plain"], ids)[1], outside_allocator()
    measure(steps["ts.guard"], ids)
    more = measure(steps["ts.guard"], ids)[1] - plain_peak + outside_allocator() - outside
    times, order, deadline = collections.defaultdict(list), random.Random(0), time.monotonic() + seconds
    while time.monotonic() < deadline or len(times["plain"]) < 3:
        for name in order.sample(list(steps), len(steps)):
            times[name].append(measure(steps[name], ids)[0])
    print(f"{workload}: {len(times['plain'])} rounds; the guard takes {more / 2**20:.1f} MiB more", end="")
    print(f", of which {buffer_bytes / 2**20:.1f} MiB are the copy of the buffers")
    for name in steps:
        ratios = [own / plain for own, plain in zip(times[name], times["plain"], strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        milliseconds = statistics.median(times[name]) * 1000
        print(f"  {name:<24}{milliseconds:8.2f} ms {median:7.3f}x   quartiles {low:.3f} to {high:.3f}", flush=True)


def main():
    workloads = [*WORKLOADS, f"{COMPILED}llama"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--seconds", type=float, default=20, help="of timing, for each workload")
    parser.add_argument("--foreach", action="store_true", help="AdamW that is not fused, behind which no wait can hide")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    for workload in arguments.workloads:
        run(workload, arguments.seconds, fused=not arguments.foreach)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
