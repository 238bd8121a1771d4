"""Write the tables of docs/benchmarks*.md from benchmarks/results.

python scripts/benchmark_tables.py [RESULT.json ...]

Result files from elsewhere, such as another machine, are first merged into benchmarks/results.
A page asks for a table with the lines `<!-- table BENCHMARK TABLE -->` and `<!-- end of table -->`.
"""

import argparse
import collections
import re
import runpy
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted((ROOT / "docs").glob("benchmarks*.md"))
MARKED = re.compile(r"(?s)<!-- table (\S+) (\S+) -->\n.*?<!-- end of table -->")
recording = types.SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "recording.py")))


def read_results(folder=recording.RESULTS):
    """Every table, by the name of its benchmark and its own."""
    files = {path.stem: recording.read(path) for path in sorted(folder.glob("*.json"))}
    return {(benchmark, name): table for benchmark, tables in files.items() for name, table in tables.items()}


def caption(hardware, rows):
    commands = collections.defaultdict(dict)
    for row in rows:
        versions = ", ".join(f"{name} {version}" for name, version in row["versions"].items())
        commands[f" ({versions})" if versions else ""][f"`{row['command']}`"] = None
    return f"On {hardware}, from {'; '.join(', '.join(each) + versions for versions, each in commands.items())}:"


def markdown(table):
    """One table for each hardware, under a line that says how it was measured."""
    by_hardware = collections.defaultdict(list)
    for row in table["rows"]:
        by_hardware[row["hardware"]].append(row)
    parts = []
    for hardware, rows in by_hardware.items():
        lines = [table["columns"], ["---"] * len(table["columns"])]
        for above, row in zip([None, *rows], rows, strict=False):
            first, *rest = row["cells"]
            lines.append(["" if above and above["cells"][0] == first else first, *rest])
        parts += [caption(hardware, rows), "\n".join(map(recording.markdown_row, lines))]
    return "\n\n".join(parts)


def regenerated(page, results):
    """The page, with its marked tables made anew."""

    def marked(match):
        text = markdown(results[match.groups()]) if match.groups() in results else "This has not been measured."
        return f"<!-- table {match[1]} {match[2]} -->\n{text}\n<!-- end of table -->"

    return MARKED.sub(marked, page)


def unshown(results):
    """The tables that no page asks for."""
    return sorted(results.keys() - {key for path in PAGES for key in MARKED.findall(path.read_text(encoding="utf-8"))})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, metavar="RESULT.json")
    files = parser.parse_args().files
    for path in files:
        if not (path.is_file() and path.suffix == ".json" and (ROOT / "benchmarks" / f"{path.stem}.py").exists()):
            parser.error(f"{path} is not a result file: expected NAME.json, as benchmarks/NAME.py writes it")
    for path in files:
        recording.merge(recording.RESULTS / path.name, recording.read(path))
    results = read_results()
    for path in PAGES:
        path.write_text(regenerated(path.read_text(encoding="utf-8"), results), encoding="utf-8")
    for benchmark, table in unshown(results):
        print(f"No page shows this table. Add <!-- table {benchmark} {table} --> and <!-- end of table --> to one.")


if __name__ == "__main__":
    main()
