"""What the page says and draws, without a browser."""

import dataclasses
import math
import re
import sys
import types
import typing
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from commands import call
from samples import FINDING, REPORT, SCAN
from tensorsan._render.html import html_page
from tensorsan._render.html.grids import damage_map, heat_map
from tensorsan._render.html.layers import keep_table
from tensorsan._render.html.plots import Bar, profile
from tensorsan._render.html.scale import number, percent
from tensorsan._render.html.tensors import over_checkpoints
from tensorsan._report import Damage, Ignored, Magnitudes, Report


def badges(report):
    return re.findall(r'class="badge (\w+)">([^<]*)', html_page(report))


def anything(hint):
    """Whatever a report's file may hold in a field of that type, sensible or not."""
    if dataclasses.is_dataclass(hint):
        return st.builds(hint, **{name: anything(field) for name, field in typing.get_type_hints(hint).items()})
    parts = typing.get_args(hint)
    if isinstance(hint, types.UnionType):
        return st.none() | anything(parts[0])
    if parts[-1:] == (...,):
        return st.lists(anything(parts[0]), max_size=3).map(tuple)
    if parts:
        return st.tuples(*map(anything, parts))
    return {str: st.sampled_from(["", "a.0", "`<\n\udce9"]), int: st.integers(-1, 9)}.get(hint, st.from_type(hint))


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(anything(Report))
def test_every_report_has_a_page_with_finite_coordinates(report):
    page = html_page(report).encode()
    assert not re.search(rb' (?:d|points|cx|cy|style)="[^"]*(?:nan|inf)', page)


def test_only_a_whole_clean_run_is_green():
    assert badges(Report()) == [("good", "clean")]
    assert badges(Report(unchecked=REPORT.unchecked)) == [("doubt", "1 unchecked")]
    assert badges(Report(program_status=1)) == [("doubt", "ended with status 1")]
    assert badges(REPORT) == [("bad", "1 finding"), ("doubt", "1 unchecked")]


def test_control_characters_and_stray_bytes_in_a_name_are_spelled_out():
    page = html_page(Report(tensors=(replace(SCAN.tensors[0], name="caf\udce9\u202e\x1b"),)))
    assert r">caf\udce9\u202e\x1b</td>" in page


def test_findings_beyond_the_first_few_are_in_a_table():
    findings = tuple(replace(FINDING, origin=replace(FINDING.origin, module=f"block_{n}")) for n in range(500))
    page = html_page(Report(findings=findings))
    assert page.count("finding card") == 20
    assert '"block_499"' in page


def test_pooled_heat_map_keeps_the_worst_of_each_cell():
    values = [[1.0] * 512 for _ in range(480)]
    values[3][5], values[2][4], values[479][511] = math.nan, math.inf, 250.0
    layers = tuple(f"l{n}" for n in range(480))
    grid = heat_map(Magnitudes("weight", layers, tuple(range(0, 5120, 10)), tuple(map(tuple, values)))).grid
    assert (grid.rows[1], grid.columns[2], grid.cells[1][2]) == ("l2 to l3", "step 40 to 50", "NaN")
    assert grid.paths["nan"] == "M2 1h1v1h-1z"
    assert grid.cells[-1][-1] == "250"


def test_damage_rows_are_named_by_the_tensors_own_index():
    grid = damage_map(Damage((2, 3, 10), ((0.0, 1e-9), (0.0, 0.0), (0.0, 0.0))))
    assert grid.rows == ["[0, 0, :] to [0, 1, :]", "[0, 2, :] to [1, 0, :]", "[1, 1, :] to [1, 2, :]"]
    assert grid.paths == {0.5: "M1 0h1v1h-1z"}


def test_mask_neither_sets_the_scale_nor_hides_an_overflow():
    chart = profile([Bar("mask", 3e38, "mask"), Bar("wo", 1e5, "inf"), Bar("wi", 10.0, "fine")] * 1000, 65504.0)
    assert chart.y_ticks[-1].label == "1e6"
    assert set(chart.columns) == {"wo"}


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.0, "0"), (0.01234, "0.0123"), (999.7, "1,000"), (65504.0, "65,504"), (3.4e38, "3.4e38"), (1e-7, "1e-7")],
)
def test_number(value, text):
    assert number(value) == text


def test_percent_never_rounds_to_none_or_all():
    assert list(map(percent, [0, 1e-9, 0.002, 0.25, 0.99999, 1])) == ["0%", "<0.01%", "0.2%", "25%", ">99.9%", "100%"]


def test_loaded_report_shows_itself_in_ipython_and_loads_jinja_only_then(tmp_path):
    REPORT.save(tmp_path / "report.json")
    probe = """
import sys, tensorsan as ts
report = ts.Report.load("report.json")
assert not {"jinja2", "pygments", "rich"} & set(sys.modules)
from IPython.core.formatters import DisplayFormatter
shown, _ = DisplayFormatter().format(report)
print("<iframe" in shown["text/html"], shown["text/plain"].splitlines()[0])
"""
    done = call(sys.executable, "-c", probe, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("True NaN in the loss (train.py:11), born as Inf in block.6.wo\n", "")


def test_without_jinja_a_notebook_gets_the_text(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    shown = Report(findings=(replace(FINDING, fix="Use a < b."),))._repr_html_()
    assert shown.startswith("<pre>NaN in the loss")
    assert "Use a &lt; b." in shown
    assert "pip install jinja2" in shown


def test_folder_of_checkpoints_gets_a_heat_map_by_name_and_step():
    counter = replace(SCAN.tensors[0], name="ids", dtype="int64")
    grid = heat_map(over_checkpoints(replace(SCAN, tensors=(*SCAN.tensors, counter)))).grid
    assert (grid.rows, grid.columns) == (["layer.2.w", "layer.10.w"], ["step 10", "step 20"])
    assert grid.cells == [["0.5", "NaN"], ["300", "40"]]


def test_nodes_to_keep_share_a_row_with_those_of_their_module():
    names, nodes = keep_table(["/block.0/norm/Pow", "node_7", "/block.0/norm/Sqrt"]).columns
    rows = [(names.texts[name], nodes.texts[node]) for name, node in zip(names.codes, nodes.codes, strict=True)]
    assert rows == [("/block.0/norm", "Pow, Sqrt"), ("node_7", "")]


def test_the_page_gives_the_entry_of_a_finding_and_lists_what_was_suppressed():
    suppressed = Ignored("train.py", 6, "aten.log", "declared deliberate", 1200, entry="<i>.py")
    page = html_page(Report(findings=(replace(FINDING, entry='<b>".py:9'),), ignored=(suppressed,)))
    assert "ignore = [&#34;&lt;b&gt;\\&#34;.py:9&#34;]" in page
    listing = page.partition('id="suppressed"')[2].partition("</section>")[0]
    assert "&lt;i&gt;" in listing
    assert "1,200" in listing
    assert "Ignored as harmless" not in page
