"""The programs in `programs`, and what counts as the right report on each."""

import json
from pathlib import Path

FOLDER = Path(__file__).with_name("programs")
ANSWERS = json.loads((FOLDER / "expected.json").read_text())


def check(name, report):
    lines = ANSWERS[name].get("lines")
    if not lines:
        assert report.verdict == "clean", str(report)
        return
    assert report.findings, str(report)
    origin = report.findings[0].origin
    assert Path(origin.file).name == Path(name).name and origin.line in lines, str(report)
