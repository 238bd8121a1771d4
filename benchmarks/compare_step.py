"""What `compare` costs on a GPU: a training step recorded, with a shadow, and under PyTorch's DebugMode, in turns.

python benchmarks/compare_step.py [--workloads gpt2 llama] [--rounds 3]
"""

import collections
import contextlib
import functools
import statistics
import warnings

import recording
import torch
import transformers
from torch.utils._debug_mode import DebugMode
from training_step import LABELS, measure, outside_allocator, ways_to_run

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


def cells(workload, results, outside):
    """Each ratio to the plain step, with the memory that it adds to the peak of PyTorch's allocations."""
    plain, peak = statistics.median(seconds for seconds, _ in results["plain"]), results["plain"][-1][1]
    row = {"workload": LABELS[workload], "plain": recording.milliseconds(plain), "its peak": recording.memory(peak)}
    for name in ("recorded", "DebugMode", "float32 shadow"):
        if runs := results.get(name):
            ratio = statistics.median(seconds for seconds, _ in runs) / plain
            row[name] = f"{ratio:.2f}, {recording.memory(runs[-1][1] - peak)}"
        else:
            row[name] = "does not fit"
    return row | {"tensorsan's buffers": recording.memory(outside)}


def main():
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=("gpt2", "llama", "launch-bound"), default=["gpt2", "llama"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    recorder = recording.Recorder(__file__, arguments.results, recording.torch_device(), "torch", "transformers")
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
        for name, watcher in {"DebugMode": hashed, "float32 shadow": functools.partial(recorded, "float32")}.items():
            try:
                results[name] = [measure(step, watcher, 1)]
            except DoesNotFitError as error:
                print(f"  {error}")
        recorder.row("step", cells(workload, results, outside))
        del step
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
