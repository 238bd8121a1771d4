"""Names the file into which a finding's value was saved."""

from __future__ import annotations

import os
from types import FrameType
from typing import NamedTuple

from tensorsan import _saves
from tensorsan._report import Finding, Note

SAVED = "in a tensor that is saved"


class SavedFile(NamedTuple):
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


def saved_file(finding: Finding, frame: FrameType) -> SavedFile:
    """Call it at the symptom, while the save is still running."""
    paths = [] if finding.symptom.kind != "read" else [*_saves.named_paths(frame), *_saves.SaveWatch().files()]
    return SavedFile(paths, finding)


def is_computing(finding: Finding) -> bool:
    """Whether the symptom came in the midst of a training step, where the files that are open are logs."""
    return finding.symptom.kind in ("loss", "gradient", "weight", "buffer", "collapse")
