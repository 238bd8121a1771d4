"""A guard's dump: a folder that appears whole or not at all. docs/guard-files.md gives its format."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from tensorsan._report import Note, Report, ReportError
from tensorsan._report.atomic import owner_only
from tensorsan._report.provenance import stamped
from tensorsan._report.redaction import Redactor

VERSION = 1
"""Files and fields may be added to a version. Every later release must open this one."""


def write_dump(root: Path, report: Report, step: int, framework: str, fill: Callable[[Path], Iterable[str]]) -> Report:
    """Write the report and what `fill` adds to a new folder. Returns the report, with a note of how that went.

    `fill` makes its files with `create`, and returns the secrets among the step's arguments, for the report to omit.
    """
    rank = report.findings[0].origin.rank
    name = f"step-{step:06d}" + ("" if rank is None else f"-rank-{rank}")
    draft = root / f".tensorsan-{os.urandom(8).hex()}.tmp"
    try:
        draft.mkdir(0o700, parents=True)
        report = Redactor(fill(draft)).tree(stamped(report))
        write_text(draft / "report.json", report.to_json())
        manifest = {"version": VERSION, "framework": framework, "step": step, "rank": rank}
        manifest["files"] = sorted(file.name for file in draft.iterdir())
        write_text(draft / "dump.json", json.dumps(manifest, indent=2) + "\n")
        names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
        unused = next(root / each for each in names if not os.path.lexists(root / each))
        note = f"the dump is in {draft.rename(unused)}"
    except Exception as error:  # whatever went wrong, the finding matters more
        note = f"no dump could be written to {root}: {error}"
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return dataclasses.replace(report, warnings=(Note(note), *report.warnings))


def create(path: Path) -> BinaryIO:
    """A dump holds training data, so only its owner can read a file of it, also one that is moved out."""
    return open(path, "xb", opener=owner_only)


def write_text(path: Path, text: str) -> None:
    with create(path) as file:
        file.write(text.encode())


def open_dump(folder: Path) -> Report:
    """The report of a dump that is whole, and of a version that this release knows."""
    try:
        manifest = json.loads((folder / "dump.json").read_bytes())
        version = manifest["version"]
        if version > VERSION:
            raise ReportError(
                f"{folder} is a dump of version {version}, and this release reads up to {VERSION}; upgrade tensorsan"
            )
        missing = [name for name in manifest["files"] if not (folder / name).is_file()]
    except OSError as error:
        advice = "give a report's file, or one dump's own folder, such as dumps/step-000012"
        raise ReportError(f"cannot read {folder / 'dump.json'}: {error.strerror}; {advice}") from error
    except (ValueError, TypeError, KeyError) as error:
        raise ReportError(f'{folder / "dump.json"} is damaged: it is not JSON with "version" and "files"') from error
    if missing:
        raise ReportError(f"the dump in {folder} lacks {', '.join(missing)}; copy it again, or give its report.json")
    return Report.load(folder / "report.json")
