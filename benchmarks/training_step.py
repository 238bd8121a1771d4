"""A training step on a GPU: plain, traced, and under the peers, in one run.

python benchmarks/training_step.py [--workloads gpt2 llama launch-bound] [--rounds 5] [--profile]
"""

import argparse
import collections
import contextlib
import statistics
import time
import warnings

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import tensorsan as ts

LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
# name: (configuration, dtype of the weights, batch, length)
WORKLOADS = {
    "gpt2": (transformers.GPT2Config(), torch.float32, 16, 1024),
    "llama": (transformers.LlamaConfig(**LLAMA), torch.bfloat16, 4, 2048),
    "launch-bound": (transformers.GPT2Config(), torch.float32, 1, 128),
}


class Idle(TorchDispatchMode):
    """What any tracer that is a dispatch mode costs before it does anything."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def traced():
    with ts.trace() as trace:
        yield
    if trace.report.verdict != "clean":
        raise SystemExit(f"the traced step was not clean: {trace.report}")


WATCHERS = {
    "plain": contextlib.nullcontext,
    "tensorsan": traced,
    "idle dispatch mode": Idle,
    "detect_anomaly": torch.autograd.detect_anomaly,
}


def make_step(workload):
    config, dtype, batch, length = WORKLOADS[workload]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
        ids = torch.randint(config.vocab_size, (batch, length))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype is torch.float32):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(step, watcher, steps):
    """Seconds a step, and the peak of PyTorch's allocations."""
    with watcher():
        # The warm-up is called from the same line, as in a training loop: the tracer learns each new stack once.
        for index in range(1 + steps):
            step()
            if index == 0:
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
                start = time.perf_counter()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps, torch.cuda.max_memory_allocated()


def outside_allocator():
    """Device memory in use that PyTorch's allocator does not account for."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def profile(step):
    """Where a traced step's time on the GPU goes."""
    with traced():
        step()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            step()
            torch.cuda.synchronize()
    kernels = collections.defaultdict(list)
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            ours = "census" in event.name or "tensorsan" in event.name
            kind = (
                "the model's kernels"
                if not ours
                else "long censuses"
                if event.device_time > 5
                else "censuses under 5 us"
            )
            kernels[kind].append(event.device_time)
    for kind, times in sorted(kernels.items()):
        print(f"  {kind:<22}{len(times):>6} launches {sum(times) / 1000:8.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also split a traced step's GPU time by kernel")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    outside = 0
    for workload in arguments.workloads:
        step = make_step(workload)
        measure(step, contextlib.nullcontext, 2)
        before = outside_allocator()
        with traced():
            step()
            # The buffers of one trace are kept for the next, so they are paid for once.
            outside += outside_allocator() - before
        results = collections.defaultdict(list)
        for _ in range(arguments.rounds):
            for name, watcher in WATCHERS.items():
                results[name].append(measure(step, watcher, 1 if name == "detect_anomaly" else 4))
        medians = {name: statistics.median(seconds for seconds, _ in runs) for name, runs in results.items()}
        print(workload)
        for name, seconds in medians.items():
            peak = (results[name][-1][1] - results["plain"][-1][1]) / 2**20
            print(f"  {name:<22}{seconds * 1000:8.1f} ms {seconds / medians['plain']:6.2f}x   peak {peak:+7.1f} MiB")
        if arguments.profile:
            profile(step)
        del step
        torch.cuda.empty_cache()
    print(f"tensorsan's own device memory: {outside / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
