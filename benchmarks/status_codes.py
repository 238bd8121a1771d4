"""What a successful `ts.status.check` costs, and how fast `tensorsan explain` reads logs.

    python benchmarks/status_codes.py [--megabytes 1000]

Times are CPU times. Each log is written to a temporary file, and so is read from the page cache.
"""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import recording
from cuda.bindings import runtime

from tensorsan import status

FAILURE = "[rank3]: torch.AcceleratorError: CUDA error: an illegal memory access was encountered\n"
LOGS = {
    "training, one failure": [
        "2026-01-05 10:{m}:{s},{n} INFO [rank{rank}] step {i}: loss={x} lr={x} grad_norm={x} tokens/s={n}\n"
    ],
    "coloured, with progress bars and near misses": [
        "\x1b[32m10:{m}:{s}\x1b[0m | \x1b[1mINFO\x1b[0m | cuda:{rank} val_error={x} failures=0 peak memory {n} MB\r\n",
        "Epoch {m}: {s}%|████████▌   | {i}/{i} [00:{s}<00:{m}, {x}it/s, loss={x}]\r",
        "node{rank}:{n}:{n} [{rank}] NCCL INFO AllReduce: opCount {i} count {n} datatype 7 op 0 root 0 [nranks=8]\n",
    ],
    "one line with no end": ["{x} {x} {x} {x} {i} "],
    "every line a failure": [
        "[rank{rank}]:/src/Indexing.cu:1515: indexSelectLargeIndex: block: [{n},0,0], thread: [{s},0,0] "
        "Assertion `srcIndex < srcSelectDimSize` failed.\n",
        "[01/05/2026-10:{m}:{s}] [TRT] [E] [cudaResources.cpp::~ScopedCudaEvent::24] Error Code 1: Cuda Runtime "
        "(an illegal memory access was encountered)\n",
    ],
}
GREP = "cuda.?(error|failure|runtime)|_status_|nccl (error|warn)|out of memory|assertion"


def by_hand(result):
    error, *values = result
    if error != runtime.cudaError_t.cudaSuccess:
        raise RuntimeError(error)
    return values[0] if values else None


def nothing(result):
    pass


def time_checks(recorder):
    success = runtime.cudaError_t.cudaSuccess
    names = {"check": status.check, "errcheck": status.errcheck("cublas"), "by_hand": by_hand, "nothing": nothing}
    names |= {"success": success, "pair": (success, 4096)}
    statements = {
        "`ts.status.check` of cuda-bindings' `(status, value)`": "check(pair)",
        "of a bare enum": "check(success)",
        "of an integer, with its library and a message": "check(0, 'cublas', message='gemm')",
        "`errcheck`": "errcheck(0, None, ())",
        "the usual hand-written helper, on the same tuple": "by_hand(pair)",
        "a Python function that does nothing": "nothing(pair)",
    }
    timers = [timeit.Timer(statement, globals=names, timer=time.process_time) for statement in statements.values()]
    # In turns, since a shared machine's speed drifts.
    rounds = [[timer.timeit(50_000) / 50_000 for timer in timers] for _ in range(100)]
    for label, *seconds in zip(statements, *rounds, strict=True):
        recorder.row("calls", {"a successful call": label, "ns": f"{min(seconds) * 1e9:.0f}"})


def write_log(path, templates, megabytes):
    rng = random.Random(0)
    fields = (
        {"i": i, "m": rng.randrange(60), "s": rng.randrange(60), "n": rng.randrange(9999), "rank": i % 8}
        for i in range(100_000)
    )
    lines = (
        template.format(x=f"{rng.random():.4f}", **each) for template, each in zip(itertools.cycle(templates), fields)
    )
    stretch = "".join(lines).encode()
    with path.open("wb") as log:
        while log.tell() < megabytes * 1e6:
            log.write(stretch)
        log.write(FAILURE.encode())


def measure(*command):
    """Return the CPU seconds and the peak megabytes of a command."""
    # Into a file, since grep stops at the first match if its output goes nowhere.
    with tempfile.TemporaryFile() as output:
        _, exit_status, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
    assert exit_status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def time_logs(recorder, megabytes):
    with tempfile.TemporaryDirectory() as folder:
        log, found = Path(folder, "log"), Path(folder, "found.json")
        for name, templates in LOGS.items():
            write_log(log, templates, megabytes)
            size = log.stat().st_size / 1e6
            seconds, memory = measure(sys.executable, "-m", "tensorsan", "explain", "--json", found, log)
            assert "cudaErrorIllegalAddress" in [each["name"] for each in json.loads(found.read_text())["statuses"]]
            grep, wc = measure("env", "LC_ALL=C", "grep", "-aciE", GREP, log)[0], measure("wc", "-l", log)[0]
            row = {"log": name, "explain, MB/s": f"{size / seconds:,.0f}", "its peak memory, MB": f"{memory:.0f}"}
            peers = {"`grep -ciE`, MB/s": f"{size / grep:,.0f}", "`wc -l`, MB/s": f"{size / wc:,.0f}"}
            recorder.row("logs", row | peers)


def main():
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of each log")
    options = parser.parse_args()
    recorder = recording.Recorder(__file__, options.results, recording.cpu(1), "cuda-bindings")
    time_checks(recorder)
    time_logs(recorder, options.megabytes)


if __name__ == "__main__":
    main()
