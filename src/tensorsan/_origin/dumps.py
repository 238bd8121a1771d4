"""A guard's dump: a folder that appears whole or not at all. docs/guard.md gives its format."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from tensorsan._report import Note, Report

VERSION = 1


def write_dump(root: Path, report: Report, step: int, framework: str, fill: Callable[[Path], None]) -> Report:
    """Write the report and what `fill` adds to a new folder. Returns the report, with a note of how that went."""
    rank = report.findings[0].origin.rank
    name = f"step-{step:06d}" + ("" if rank is None else f"-rank-{rank}")
    draft = root / f".tensorsan-{os.urandom(8).hex()}.tmp"
    try:
        draft.mkdir(parents=True)
        report.save(draft / "report.json")
        fill(draft)
        manifest = {"version": VERSION, "framework": framework, "step": step, "rank": rank}
        manifest["files"] = sorted(file.name for file in draft.iterdir())
        (draft / "dump.json").write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
        note = f"the dump is in {draft.rename(next(root / each for each in names if not (root / each).exists()))}"
    except Exception as error:  # whatever went wrong, the finding matters more
        note = f"no dump could be written to {root}: {error}"
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return dataclasses.replace(report, warnings=(Note(note), *report.warnings))
