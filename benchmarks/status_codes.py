"""What a successful `ts.status.check` costs, and how fast `tensorsan explain` reads logs.

    python benchmarks/status_codes.py [--megabytes 1000]

Times are CPU times. Each log is written to a temporary file, and so is read from the page cache.
"""

import argparse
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


def time_checks():
    success = runtime.cudaError_t.cudaSuccess
    names = {"check": status.check, "errcheck": status.errcheck("cublas"), "by_hand": by_hand, "nothing": nothing}
    names |= {"success": success, "pair": (success, 4096)}
    statements = ["check(pair)", "check(success)", "check(0, 'cublas', message='gemm')", "errcheck(0, None, ())"]
    print("| call | ns |\n| --- | --- |")
    statements += ["by_hand(pair)", "nothing(pair)"]
    timers = [timeit.Timer(statement, globals=names, timer=time.process_time) for statement in statements]
    # In turns, since a shared machine's speed drifts.
    rounds = [[timer.timeit(50_000) / 50_000 for timer in timers] for _ in range(100)]
    for statement, *seconds in zip(statements, *rounds, strict=True):
        print(f"| `{statement}` | {min(seconds) * 1e9:.0f} |")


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


def time_logs(megabytes):
    print("\n| log | explain, MB/s | its peak memory, MB | `grep -ciE`, MB/s | `wc -l`, MB/s |\n|" + " --- |" * 5)
    with tempfile.TemporaryDirectory() as folder:
        log, found = Path(folder, "log"), Path(folder, "found.json")
        for name, templates in LOGS.items():
            write_log(log, templates, megabytes)
            size = log.stat().st_size / 1e6
            seconds, memory = measure(sys.executable, "-m", "tensorsan", "explain", "--json", found, log)
            assert "cudaErrorIllegalAddress" in [each["name"] for each in json.loads(found.read_text())["statuses"]]
            grep, wc = measure("env", "LC_ALL=C", "grep", "-aciE", GREP, log)[0], measure("wc", "-l", log)[0]
            print(
                f"| {name} | {size / seconds:,.0f} | {memory:.0f} | {size / grep:,.0f} | {size / wc:,.0f} |", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of each log")
    megabytes = parser.parse_args().megabytes
    time_checks()
    time_logs(megabytes)
