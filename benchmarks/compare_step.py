"""What `compare` costs on a GPU: a training step recorded, with a shadow, and under PyTorch's DebugMode, in turns.

python benchmarks/compare_step.py [--workloads gpt2 llama] [--rounds 3]
"""

import argparse
import collections
import contextlib
import functools
import statistics
import warnings

import torch
import transformers
from torch.utils._debug_mode import DebugMode
from training_step import measure, outside_allocator, ways_to_run

from tensorsan._trace.results import EndOfRecording, Recording
from tensorsan._tracers.results import RunRecorder


class DoesNotFitError(Exception):
    pass


@contextlib.contextmanager
def recorded(shadow=None):
    recorder = RunRecorder(Recording(shadow))
    recorder.start()
    try:
        with contextlib.suppress(EndOfRecording):
            yield
    finally:
        tape = recorder.stop()
    if tape.failure:
        raise DoesNotFitError(tape.failure)
    if tape.gaps:
        print(f"  the recording has gaps: {tape.gaps}")


@contextlib.contextmanager
def hashed():
    with DebugMode(), DebugMode.log_tensor_hashes():
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=("gpt2", "llama", "launch-bound"), default=["gpt2", "llama"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    outside = 0
    for workload in arguments.workloads:
        step, _ = ways_to_run(workload)
        measure(step, contextlib.nullcontext, 2)
        before = outside_allocator()
        measure(step, recorded, 1)
        outside += outside_allocator() - before
        results = collections.defaultdict(list)
        for _ in range(arguments.rounds):
            for name, watcher in {"plain": contextlib.nullcontext, "recorded": recorded}.items():
                results[name].append(measure(step, watcher, 4))
        print(workload)
        for name, watcher in {"DebugMode": hashed, "float32 shadow": functools.partial(recorded, "float32")}.items():
            try:
                results[name] = [measure(step, watcher, 1)]
            except DoesNotFitError as error:
                print(f"  {error}")
        plain = statistics.median(seconds for seconds, _ in results["plain"])
        for name, runs in results.items():
            seconds, peak = statistics.median(each for each, _ in runs), runs[-1][1] - results["plain"][-1][1]
            print(f"  {name:<16}{seconds * 1000:8.1f} ms {seconds / plain:6.2f}x   peak {peak / 2**20:+9.1f} MiB")
        print(f"  the plain step's peak is {results['plain'][-1][1] / 2**20:,.0f} MiB", flush=True)
        del step
        torch.cuda.empty_cache()
    print(f"tensorsan's own device memory: {outside / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
