"""The figures in the docs are those that the benchmarks recorded."""

import json
import re
import runpy
import sys
import types

import pytest

from docs.pages import PAGES, ROOT

tables = types.SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/benchmark_tables.py")))
RESULTS = tables.read_results()


def numbers(text):
    return set(re.findall(r"\d+(?:[.,]\d+)*", text))


@pytest.mark.parametrize("name", [path.name for path in tables.PAGES])
def test_the_tables_have_not_drifted(name):
    text = PAGES[name].text
    assert text == tables.regenerated(text, RESULTS), "run `python scripts/benchmark_tables.py`"


def test_every_recorded_table_is_shown():
    assert not tables.unshown(RESULTS)


def test_each_figure_of_the_readme_is_in_the_results():
    """The figures in a row of the README's table must all come from one recorded table."""
    recorded = [numbers(" ".join(cell for row in each["rows"] for cell in row["cells"])) for each in RESULTS.values()]
    section = PAGES["README.md"].text.partition("## Figures")[2].partition("\n## ")[0]
    rows = [figures for figures in re.findall(r"(?m)^\|[^|]*\|(.*)", section) if numbers(figures)]
    assert rows
    assert not [figures for figures in rows if not any(numbers(figures) <= each for each in recorded)]


@pytest.fixture
def record(tmp_path, monkeypatch):
    def record(hardware, table, cells):
        monkeypatch.setattr(sys, "argv", ["step.py", "--results", str(tmp_path), "--loop", table])
        tables.recording.Recorder("step.py", tmp_path, hardware).row(table, cells)
        return json.loads((tmp_path / "step.json").read_text(encoding="utf-8"))

    return record


def test_a_run_replaces_only_the_rows_that_it_measured(record):
    for table, model in [("fused", "a"), ("fused", "b"), ("scaler", "a")]:
        record("H100", table, {"model": model, "ratio": "1.1"})
    saved = record("H100", "fused", {"model": "a", "ratio": "1.2"})
    assert [row["cells"] for row in saved["fused"]["rows"]] == [["a", "1.2"], ["b", "1.1"]]
    assert [row["command"] for row in saved["scaler"]["rows"]] == ["python benchmarks/step.py --loop scaler"]


def test_rows_from_different_hardware_do_not_share_a_table(record):
    record("H100", "fused", {"model": "a", "ratio": "1.1"})
    saved = record("H200", "fused", {"model": "b", "ratio": "1.2"})
    _, first, second = tables.markdown(saved["fused"]).split("On ")
    assert first.startswith("H100") and first.endswith("| --- |\n| a | 1.1 |\n\n")
    assert second.startswith("H200") and second.endswith("| --- |\n| b | 1.2 |")
