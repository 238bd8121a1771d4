"""The programs in `programs`, and what counts as the right report on each."""

import json
from pathlib import Path

FOLDER = Path(__file__).with_name("programs")
ANSWERS = json.loads((FOLDER / "expected.json").read_text())
ONLY_IN_THE_STRETCH = {"fault/blockwise_attention.py", "fault/value_learning.py"}
"""Nothing between the last agreement and the first disagreement has a counterpart, and the origin is not the first."""


def check(name, report):
    lines = ANSWERS[name].get("lines")
    if not lines:
        assert report.verdict == "clean", str(report)
        return
    assert report.findings, str(report)
    finding = report.findings[0]
    if name in ONLY_IN_THE_STRETCH:
        assert finding.uncertain and lines[0] in [each.line for each in finding.difference.program], str(report)
    else:
        assert Path(finding.origin.file).name == Path(name).name and finding.origin.line in lines, str(report)
