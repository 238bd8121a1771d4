"""How often health speaks on healthy runs, and how soon on planted faults. It exits with 1 if either is wrong.

python tests/health/sweep_training.py [--seeds N] [--first-seed N] [--steps N] [--trace] [--only TEXT]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

import tensorsan as ts
from health.programs import FAULTS, HEALTHY
from health.watching import Watcher

WITHIN = 50
# A trace sees these overflows in the very op, and names that.
IN_A_TRACE = {"moment_overflow": "absorbed_overflow", "clip_overflow": "absorbed_overflow"}


def watch(run, steps, traced):
    """The findings and the warnings."""
    if not traced:
        watcher = Watcher(run).train(steps)
        return watcher.findings, watcher.warnings
    with ts.trace(on_fault="record") as trace:
        run.train(steps)
    return trace.report.findings, [each.what for each in (*trace.report.warnings, *trace.report.unchecked)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--trace", action="store_true", help="watch with ts.trace, and not as the guard does")
    parser.add_argument("--only", default="", help="only the runs with this in their names")
    options = parser.parse_args()
    torch.set_num_threads(1)
    alarms, found = [], []
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        for name in filter(lambda name: options.only in name, HEALTHY):
            findings, warnings = watch(HEALTHY[name](seed), options.steps, options.trace)
            alarms.append(bool(findings))
            said = [finding.cause for finding in findings] + [text.partition(".")[0] for text in warnings]
            print(f"{'WRONG' if findings else 'ok':5} {name}, seed {seed}: {said or 'silent'}", flush=True)
        for name in filter(lambda name: options.only in name, FAULTS):
            fault = FAULTS[name]
            findings, warnings = watch(fault.make(seed), fault.begins + WITHIN, options.trace)
            delays = {finding.cause: finding.origin.step - fault.begins for finding in reversed(findings)}
            causes = {fault.cause, IN_A_TRACE.get(fault.cause) if options.trace else None}
            found.append(bool(causes & delays.keys()) and min(delays.values()) >= 0)
            said = [text.partition(".")[0] for text in warnings]
            print(
                f"{'ok' if found[-1] else 'WRONG':5} {name}, seed {seed}: steps late {delays} {said or ''}", flush=True
            )
    print(f"healthy runs with a finding: {sum(alarms)} of {len(alarms)}")
    print(f"faults found within {WITHIN} steps: {sum(found)} of {len(found)}")
    return any(alarms) or not all(found)


if __name__ == "__main__":
    sys.exit(main())
