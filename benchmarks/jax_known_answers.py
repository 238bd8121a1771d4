"""The line that `ts.locate` blames in each known-answer JAX program, beside `jax_debug_nans` and `jax_debug_infs`.

python benchmarks/jax_known_answers.py
"""

import contextlib
import linecache
import re
import sys
import traceback
import warnings
from pathlib import Path

import jax
import recording

import tensorsan as ts

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from jax_source import programs


def by_tensorsan(function, args):
    return [finding.origin.line for finding in ts.locate(function, args).findings[:1]]


def by_jax(function, args, infs=False, jit=True):
    """The innermost line of the program in the error, and in each error and message chained to it."""
    try:
        with jax.debug_nans(True), jax.debug_infs(infs), jax.disable_jit(not jit):
            jax.block_until_ready(function(*jax.device_put(args)))
    except FloatingPointError as first:
        lines, error = [None], first
        while error:
            frames = traceback.extract_tb(error.__traceback__)
            lines += [frame.lineno for frame in frames if frame.filename == programs.__file__][-1:]
            lines += map(int, re.findall(r"programs\.py:(\d+)", str(error))[-1:])
            error = error.__cause__ or error.__context__
        return lines
    return []


def grade(lines):
    texts = [linecache.getline(programs.__file__, line or 0).rstrip() for line in lines]
    for mark in ("origin", "decoy"):
        if any(text.endswith(f"# {mark}") for text in texts):
            return mark
    return "other line" if any(lines) else "no line"


TOOLS = {
    "`ts.locate`": by_tensorsan,
    "`jax_debug_nans`": by_jax,
    "with `jax_debug_infs`": lambda function, args: by_jax(function, args, infs=True),
    "`jax_debug_nans` with `disable_jit`": lambda function, args: by_jax(function, args, jit=False),
}
COLUMNS = {
    "origin": "the origin's line",
    "decoy": "a decoy",
    "other line": "another line",
    "no line": "no line, or silent",
}


def main():
    options = recording.argument_parser(__doc__).parse_args()
    recorder = recording.Recorder(__file__, options.results, recording.jax_device(), "jax")
    print(*TOOLS, sep="; ")
    rows = []
    for name, answer in programs.FAULTS.items():
        with contextlib.redirect_stdout(None), warnings.catch_warnings(action="ignore"):
            rows.append([grade(tool(*answer.build())) for tool in TOOLS.values()])
        print(name.ljust(40), *(cell.ljust(14) for cell in rows[-1]))
    for tool, grades in zip(TOOLS, zip(*rows, strict=True), strict=True):
        recorder.row("lines", {"tool": tool} | {column: grades.count(name) for name, column in COLUMNS.items()})


if __name__ == "__main__":
    main()
