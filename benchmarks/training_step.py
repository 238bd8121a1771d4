"""Work on a GPU: plain, traced, and under the peers, in turns.

python benchmarks/training_step.py [--workloads gpt2 llama launch-bound generate compiled] [--rounds 5] [--profile]
"""

import collections
import contextlib
import functools
import os
import statistics
import time
import warnings
from unittest import mock

import recording
import torch
import transformers

import tensorsan as ts

LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
LABELS = {
    "gpt2": "GPT-2 124M, 16x1024",
    "llama": "Llama 1.1B, 4x2048",
    "launch-bound": "GPT-2 124M, 1x128 (launch-bound)",
    "generate": "Llama `generate`, batch 8, 8 tokens",
    "compiled": "Llama 1.1B, 4x2048, each layer compiled",
}
# name: (configuration, dtype of the weights, batch, length)
WORKLOADS = {
    "gpt2": (transformers.GPT2Config(), torch.float32, 16, 1024),
    "llama": (transformers.LlamaConfig(**LLAMA), torch.bfloat16, 4, 2048),
    "launch-bound": (transformers.GPT2Config(), torch.float32, 1, 128),
    "generate": (transformers.LlamaConfig(**LLAMA), torch.bfloat16, 8, 16),
    "compiled": (transformers.LlamaConfig(**LLAMA), torch.bfloat16, 4, 2048),
}
NEW_TOKENS = 8


@contextlib.contextmanager
def traced(hook="native"):
    with mock.patch.dict(os.environ, TENSORSAN_HOOK=hook), ts.trace() as trace:
        yield
    if trace.report.verdict != "clean":
        raise SystemExit(f"the traced step was not clean: {trace.report}")


def ways_to_run(workload):
    """A step, and by name what may watch it."""
    config, dtype, batch, length = WORKLOADS[workload]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
        ids = torch.randint(config.vocab_size, (batch, length))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def train():
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype is torch.float32):
            loss = model(input_ids=ids, labels=ids, use_cache=workload != "compiled").loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def generate():
        model.eval().generate(ids, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False)

    @contextlib.contextmanager
    def compiled(watcher, **options):
        with contextlib.ExitStack() as stack:
            for layer in model.model.layers:
                forward = torch.compile(layer.forward, options=options)
                stack.enter_context(mock.patch.object(layer, "forward", forward))
            with watcher():
                yield

    watchers = {"plain": contextlib.nullcontext, "traced": traced, "in Python": lambda: traced("python")}
    if workload == "compiled":
        watchers = {name: functools.partial(compiled, watcher) for name, watcher in watchers.items()}
        watchers["nan_asserts"] = functools.partial(compiled, contextlib.nullcontext, nan_asserts=True)
    elif workload != "generate":
        watchers["detect_anomaly"] = torch.autograd.detect_anomaly
    return generate if workload == "generate" else train, watchers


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


def profile(step, watcher):
    """Print where a traced step's time on the GPU goes, and return the milliseconds of its censuses."""
    with watcher():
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
    return sum(sum(times) for kind, times in kernels.items() if "censuses" in kind) / 1000


def cells(workload, results, censuses):
    medians = {name: statistics.median(seconds for seconds, _ in runs) for name, runs in results.items()}
    row = {"workload": LABELS[workload], "plain": recording.milliseconds(medians["plain"])}
    for name in ("traced", "in Python", "detect_anomaly", "nan_asserts"):
        row[name] = f"{medians[name] / medians['plain']:.2f}" if name in medians else ""
    more = results["traced"][-1][1] - results["plain"][-1][1]
    return row | {"censuses on the GPU": censuses, "more memory": recording.memory(more)}


def main():
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also split a traced step's GPU time by kernel")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    recorder = recording.Recorder(__file__, arguments.results, recording.torch_device(), "torch", "transformers")
    outside = 0
    for workload in arguments.workloads:
        step, watchers = ways_to_run(workload)
        measure(step, watchers["plain"], 2)
        before = outside_allocator()
        with watchers["traced"]():
            step()
            # The buffers of one trace are kept for the next, so they are paid for once.
            outside += outside_allocator() - before
        results = collections.defaultdict(list)
        for _ in range(arguments.rounds):
            for name, watcher in watchers.items():
                results[name].append(measure(step, watcher, 4 if name in ("plain", "traced") else 1))
        censuses = f"{profile(step, watchers['traced']):.1f} ms" if arguments.profile else ""
        recorder.row("step", cells(workload, results, censuses))
        del step, watchers
        torch.cuda.empty_cache()
    print(f"tensorsan's own device memory: {outside / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
