"""Reports that a release saved open, whole, in every later one. The files are never edited or removed."""

import json
from pathlib import Path

import pytest

import tensorsan as ts
from commands import TENSORSAN, call
from tensorsan._render.html import html_page
from tensorsan._report import SCHEMA

HERE = Path(__file__).parent
# For each, something that a person must still be able to read in it.
SAVED = {
    "schema_1/check.json": "größe",
    "schema_1/divergence.json": "diverge.py",
    "schema_1/headroom.json": "mixed.onnx",
    "schema_1/masked_row.json": "masked_fill",
    "schema_1/scan.json": "runs/checkpoint-200",
    "schema_1/status.json": "cudaErrorMemoryAllocation",
}


def within(now, saved):
    """What `now` has at the places that `saved` has. Later versions may add fields."""
    if isinstance(saved, dict):
        return {name: within(now[name], value) for name, value in saved.items()}
    if isinstance(saved, list):
        return [within(*pair) for pair in zip(now, saved, strict=True)]
    return now


@pytest.mark.parametrize(("name", "words"), SAVED.items())
def test_a_saved_report_opens_whole(name, words):
    saved, report = json.loads((HERE / name).read_bytes()), ts.Report.load(HERE / name)
    del saved["schema"]
    assert within(json.loads(report.to_json()), saved) == saved
    assert words in str(report)
    assert words in html_page(report)


def test_the_command_shows_a_saved_report():
    done = call(*TENSORSAN, "show", "schema_1/masked_row.json", cwd=HERE)
    assert done.returncode == 3
    assert "[masked_row]" in done.stdout


def test_each_schema_has_saved_reports_and_each_is_opened():
    assert sorted(str(path.relative_to(HERE)) for path in HERE.glob("schema_*/*")) == sorted(SAVED)
    assert {name.partition("/")[0] for name in SAVED} == {f"schema_{number}" for number in range(1, SCHEMA + 1)}
