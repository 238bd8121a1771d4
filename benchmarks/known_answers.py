"""The line that tensorsan blames in each program of tests/programs, beside `detect_anomaly` and `isfinite` on each op.

python benchmarks/known_answers.py
"""

import contextlib
import multiprocessing
import os
import re
import runpy
import traceback
import warnings
from pathlib import Path

import recording
import torch
import torch._dynamo  # every optimizer imports it, so each fork would
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tensorsan as ts

PROGRAMS = Path(__file__).resolve().parents[1] / "tests" / "programs"
COLUMNS = {
    "origin": "the origin's line",
    "another line": "another line",
    "silent": "silent",
    "false alarm": "false alarms on clean programs",
}


def run(program):
    # Some programs end by raising on their own NaN, which is no tool's doing.
    with contextlib.suppress(Exception):
        runpy.run_path(program, run_name="__main__")


def innermost(program, stack):
    return [int(line) for line in re.findall(rf'"{re.escape(program)}", line (\d+)', stack)[-1:]] or [None]


def by_tensorsan(program):
    with ts.trace(on_fault="record") as trace:
        run(program)
    return [finding.origin.line for finding in trace.report.findings[:1]]


def by_detect_anomaly(program):
    """The program's innermost line in the error, and in each forward call that the warnings show."""
    with warnings.catch_warnings(record=True, action="always") as caught, torch.autograd.set_detect_anomaly(True):
        try:
            runpy.run_path(program, run_name="__main__")
        except Exception as error:
            if "returned nan values" in str(error):
                stacks = [traceback.format_exc(), *(str(warning.message) for warning in caught)]
                return [line for stack in stacks for line in innermost(program, stack)]
    return []


class FirstBadOp(TorchDispatchMode):
    """The usual hand-written tracer. It passes over memory from `empty`, and over views."""

    def __init__(self, is_bad):
        super().__init__()
        self.is_bad, self.stack = is_bad, None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if self.stack is None and not func.is_view and "empty" not in func.name():
            floats = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_floating_point()]
            if any(self.is_bad(x.to_dense().double()).any() for x in floats):
                self.stack = "".join(traceback.format_stack())
        return result


def by_first_bad_op(program, is_bad):
    with FirstBadOp(is_bad) as mode:
        run(program)
    return innermost(program, mode.stack) if mode.stack else []


TOOLS = {
    "`ts.trace`": by_tensorsan,
    "`detect_anomaly`": by_detect_anomaly,
    "the first op with a NaN or an Inf": lambda program: by_first_bad_op(program, lambda x: ~x.isfinite()),
    "the first op with a NaN": lambda program: by_first_bad_op(program, torch.isnan),
}


def in_a_fork(tool, program):
    """Programs change global state, such as the seed and the default format."""

    def answer():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        warnings.simplefilter("ignore")
        sender.send(tool(str(program)))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=answer)
    process.start()
    sender.close()
    lines = receiver.recv()
    process.join()
    return lines


def grade(program, lines):
    if program.parent.name == "clean":
        return "false alarm" if lines else "-"
    source = program.read_text().splitlines()
    if any(line and source[line - 1].endswith("# origin") for line in lines):
        return "origin"
    return "another line" if lines else "silent"


def main():
    options = recording.argument_parser(__doc__).parse_args()
    recorder = recording.Recorder(__file__, options.results, recording.cpu(), "torch")
    print(*TOOLS, sep="; ")
    rows = []
    for kind in ("fault", "clean"):
        for program in sorted((PROGRAMS / kind).glob("*.py")):
            rows.append([grade(program, in_a_fork(tool, program)) for tool in TOOLS.values()])
            print(program.stem.ljust(46), *(cell.ljust(14) for cell in rows[-1]), flush=True)
    for tool, grades in zip(TOOLS, zip(*rows, strict=True), strict=True):
        recorder.row("lines", {"tool": tool} | {column: grades.count(name) for name, column in COLUMNS.items()})


if __name__ == "__main__":
    main()
