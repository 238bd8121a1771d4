"""One decoding step of Llama 1.1B as a CUDA graph: plain and traced, in turns.

python benchmarks/graphed_decoding.py [--cache 1024] [--rounds 5] [--profile]
"""

import collections
import contextlib
import statistics
import time

import recording
import torch
import transformers
from training_step import LLAMA, outside_allocator, traced

BATCH, PROMPT, STEPS = 8, 16, 40


def graphed_step(model, length):
    """Fill a static cache with a prompt, and capture the step that takes one token and gives the next."""
    torch.manual_seed(0)
    cache = transformers.StaticCache(model.config, max_cache_len=length)
    prompt = torch.randint(model.config.vocab_size, (BATCH, PROMPT), device="cuda")
    model(prompt, past_key_values=cache, cache_position=torch.arange(PROMPT, device="cuda"))
    token, position = prompt[:, -1:].clone(), torch.tensor([PROMPT], device="cuda")
    places = torch.arange(length, device="cuda")

    def step():
        mask = (places <= position).expand(BATCH, 1, 1, length)
        logits = model(token, mask, position[None], cache, cache_position=position).logits
        token.copy_(logits.argmax(-1))
        position.add_(1)
        return logits

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()
    return graph, token, logits


def seconds_a_step(graph, after_each):
    """In all, and of the host's own time in `replay`."""
    torch.cuda.synchronize()
    start, host = time.perf_counter(), 0.0
    for _ in range(STEPS):
        before = time.perf_counter()
        graph.replay()
        host += time.perf_counter() - before
        after_each()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / STEPS, host / STEPS


def measure(model, length, watcher, *, profiled=False):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with watcher(), torch.no_grad():
        graph, token, logits = graphed_step(model, length)
        for _ in range(3):
            graph.replay()
        found = {"ahead": 1000 * seconds_a_step(graph, lambda: None)[0]}
        total, host = seconds_a_step(graph, token.tolist)
        found |= {"read": 1000 * total, "host": 1000 * host}
        found["peak"] = torch.cuda.max_memory_reserved() + outside_allocator()
        if profiled:
            profile(graph)
        return found, logits.cpu()


def profile(graph):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        graph.replay()
        torch.cuda.synchronize()
    kernels = collections.defaultdict(list)
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            kernels["censuses" if "census" in event.name else "other kernels"].append(event.device_time)
    for kind, times in sorted(kernels.items()):
        print(f"  {kind:<26}{len(times):>6} launches {sum(times) / 1000:8.3f} ms")


def median(rounds, name):
    return statistics.median(found[name] for found in rounds)


def cells(length, plain, watched):
    return {
        "static cache": f"{length:,}",
        "plain": f"{median(plain, 'ahead'):.2f} ms",
        "traced": f"{median(watched, 'ahead') / median(plain, 'ahead'):.2f}",
        "with each token read": f"{median(watched, 'read') / median(plain, 'read'):.2f}",
        # What the tracer allocates once is still there in the later plain rounds.
        "more memory": recording.memory(max(found["peak"] for found in watched) - plain[0]["peak"]),
    }


def main():
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--cache", type=int, nargs="+", default=[128, 1024], help="lengths of the static cache")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also split a traced step's GPU time by kernel")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    recorder = recording.Recorder(__file__, arguments.results, recording.torch_device(), "torch", "transformers")
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**LLAMA), dtype=torch.bfloat16)
    model.eval()
    for length in arguments.cache:
        rounds = [
            [measure(model, length, watcher) for watcher in (contextlib.nullcontext, traced)]
            for _ in range(arguments.rounds)
        ]
        plain, watched = ([each[side][0] for each in rounds] for side in (0, 1))
        recorder.row("step", cells(length, plain, watched))
        same = [sum(torch.equal(each[side][1], rounds[0][0][1]) for each in rounds) for side in (0, 1)]
        print(f"  rounds with the same bits: {same[0]} plain, {same[1]} traced")
        print(f"  the host's ms in replay: {median(plain, 'host'):.3f} plain, {median(watched, 'host'):.3f} traced")
        if arguments.profile:
            measure(model, length, traced, profiled=True)


if __name__ == "__main__":
    main()
