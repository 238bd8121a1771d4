"""Print the tables of a benchmark, and keep them in benchmarks/results/NAME.json.

A result file maps the name of each table to its columns and rows. Each row has its own command, hardware and versions,
so a run replaces the rows that it measured and leaves the others. `scripts/benchmark_tables.py` writes them into docs/.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import shlex
import sys
from pathlib import Path

RESULTS = Path(__file__).resolve().parent / "results"


def argument_parser(description):
    """A parser that has `--results`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="DIR", help="the folder for the result file")
    return parser


class Recorder:
    """One run of a benchmark. It prints the hardware and the versions of `packages` at once."""

    def __init__(self, script, folder, hardware, *packages):
        self.path = Path(folder) / f"{Path(script).stem}.json"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        versions = {"Python": platform.python_version()} | {name: importlib.metadata.version(name) for name in packages}
        self.run = {"command": command(script), "hardware": hardware, "versions": versions}
        self.last_printed = None
        print(hardware, *(f"{name} {version}" for name, version in versions.items()), sep=", ", flush=True)

    def row(self, table, cells, keys=1):
        """Print a row and save it at once, so that a run which is cut short keeps what it measured.

        `cells` maps each column to its text. The first `keys` cells identify the row within its table.
        """
        columns, texts = list(cells), [str(cell) for cell in cells.values()]
        if table != self.last_printed:
            print(f"\n{table}\n{markdown_row(columns)}")
            self.last_printed = table
        print(markdown_row(texts), flush=True)
        merge(self.path, {table: {"columns": columns, "keys": keys, "rows": [{"cells": texts, **self.run}]}})


def command(script):
    words = iter(sys.argv[1:])
    kept = ["python", f"benchmarks/{Path(script).name}"]
    for word in words:
        if word == "--results":
            next(words)
        elif not word.startswith("--results="):
            kept.append(word)
    return shlex.join(kept)


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def merge(path, measured):
    """Add tables to a result file. A row replaces the one with its keys, and a table with new columns starts anew."""
    tables = read(path) if path.exists() else {}
    for name, table in measured.items():
        earlier = tables[name]["rows"] if name in tables and tables[name]["columns"] == table["columns"] else []
        rows = {tuple(row["cells"][: table["keys"]]): row for row in earlier + table["rows"]}
        tables[name] = table | {"rows": list(rows.values())}
    text = json.dumps(tables, indent=1, ensure_ascii=False)
    # With one line for each row, a diff shows which figures have changed.
    text = re.sub(r"\n {4,}|\n {3}(?=[]}])|(?<=\[)\n {3}(?=\")|(?<=\",)\n {3}|(?<=\")\n {2}(?=])", " ", text)
    path.write_text(text + "\n", encoding="utf-8")


def markdown_row(cells):
    return f"| {' | '.join(cells)} |".replace("|  |", "| |").replace("|  |", "| |")


def cpu(cores=None):
    """The name of this processor, with the number of cores in use: by default, all that the process may use."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"(?m)^model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = cores or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
    return f"{cores} core{'s' * (cores > 1)} of {model[1] if model else platform.processor() or platform.machine()}"


def torch_device(device="cuda"):
    import torch

    return torch.cuda.get_device_name() if device == "cuda" else cpu(torch.get_num_threads())


def jax_device():
    import jax

    return cpu() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind


def number(value):
    """With two digits or more."""
    return f"{value:,.{0 if value >= 10 else 1 if value >= 1 else 2}f}"


def span(values, spec):
    """The range of some values, or the one value if they print alike."""
    return " to ".join(dict.fromkeys(format(each(values), spec) for each in (min, max))) if values else ""


def milliseconds(seconds):
    return f"{seconds * 1000:,.{0 if seconds >= 0.01 else 2}f} ms"


def memory(size):
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{round(size / 2**20):,} MiB"
