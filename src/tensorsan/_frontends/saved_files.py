"""Names the file into which a finding's value was saved."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tensorsan import _saves
from tensorsan._report import Finding, Note, Report

SAVED = "in a tensor that is saved"


class _SavedFile(NamedTuple):
    paths: list[str]
    """Where the value may end up, likeliest first. Which of them is a file shows only once the save is done."""
    finding: Finding

    def notes(self) -> list[Note]:
        symptom = self.finding.symptom
        value = symptom.what.partition(" ")[0]
        holds = (
            f"now holds the {value}" if symptom.what.endswith(SAVED) else f"was being saved, and may hold the {value}"
        )
        files = [path for path in self.paths if os.path.isfile(path)]
        return [Note(f"{path} {holds}", symptom.file, symptom.line) for path in files[:1]]


class SavedFiles:
    def __init__(self) -> None:
        self._files: list[_SavedFile] = []

    def add(self, finding: Finding) -> None:
        """Call it at the symptom, while the save is still running."""
        if finding.symptom.kind == "read":
            self._files.append(_SavedFile([*_saves.named_paths(sys._getframe()), *_saves.SaveWatch().files()], finding))

    def add_to(self, report: Report, findings: Sequence[Finding]) -> Report:
        """Only for these findings, since a forked child starts without its parent's."""
        notes = (note for file in self._files if file.finding in findings for note in file.notes())
        return dataclasses.replace(report, warnings=(*notes, *report.warnings))


def is_computing(finding: Finding) -> bool:
    """Whether the symptom came in the midst of a training step, where the files that are open are logs."""
    return finding.symptom.kind in ("loss", "gradient", "weight", "buffer", "collapse")
