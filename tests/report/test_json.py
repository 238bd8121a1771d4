"""A Report as a JSON file."""

import dataclasses
import json
import math
import os
import pickle

import pytest

from samples import FINDING, HEADROOM, REPORT, SCAN
from tensorsan._errors import TensorsanError
from tensorsan._report import NumericsError, Report, ReportError, StoredTensor

MINIMAL = """
{"schema": 1, "verdict": "findings", "program_status": null,
 "findings": [{
   "origin": {"file": "train.py", "line": 21, "op": "aten.mm", "module": "encoder.block.6.layer.1.DenseReluDense.wo",
              "phase": "forward", "step": 3, "rank": null, "node": null, "tensor": null},
   "cause": "overflow", "explanation": "...", "fix": "...", "symptom": {}, "chain": []}],
 "warnings": [], "ignored": [], "unchecked": [], "tensors": []}
"""


def test_every_field_survives_saving(tmp_path):
    row = StoredTensor("caf\udce9/模型.safetensors", "w", "bfloat16", (2, 3), 6, nan=1, first_bad=(1, 2), finite=False)
    report = dataclasses.replace(REPORT, tensors=(row,))
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report
    assert os.listdir(tmp_path) == ["report.json"]


def test_non_finite_numbers_are_strings():
    finding = dataclasses.replace(FINDING, growth=((0, math.nan), (1, math.inf), (2, -math.inf)))
    text = Report(findings=(finding,)).to_json()
    data = json.loads(text, parse_constant=pytest.fail)
    assert data["findings"][0]["growth"] == [[0, "nan"], [1, "inf"], [2, "-inf"]]
    assert Report.from_json(text).findings == (finding,)


def test_verdict_follows_from_the_contents():
    assert REPORT.verdict == "findings"
    assert Report(unchecked=REPORT.unchecked).verdict == "incomplete"
    assert Report(warnings=REPORT.warnings, ignored=REPORT.ignored).verdict == "clean"


def test_minimal_report_opens():
    (finding,) = Report.from_json(MINIMAL).findings
    assert (finding.origin.line, finding.cause, finding.chain) == (21, "overflow", ())


def test_whole_number_may_be_written_with_a_point():
    assert repr(Report.from_json(MINIMAL.replace("21", "21.0")).findings[0].origin.line) == "21"


def test_fields_added_by_a_later_version_are_passed_over():
    data = json.loads(REPORT.to_json())
    data["colour"] = data["findings"][0]["origin"]["colour"] = {"new": [1]}
    assert Report.from_json(json.dumps(data)) == REPORT


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_report_saved_again_on_windows_opens(tmp_path, encoding):
    (tmp_path / "report.json").write_text(REPORT.to_json(), encoding=encoding, newline="\r\n")
    assert Report.load(tmp_path / "report.json") == REPORT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (MINIMAL[:150].encode(), "cut short"),
        (b"\x89PNG\r\n\x1a\n\xff\xfe", "not a tensorsan report"),
        (b"[" * 100_000, "not a tensorsan report"),
        (b"[]", "not a tensorsan report"),
        (b'{"schema": 1, "statuses": []}', "not a tensorsan report"),
        (MINIMAL.replace('"schema": 1', '"schema": 2').encode(), "schema 2.*upgrade tensorsan"),
        (MINIMAL.replace("21", '"21"').encode(), r"findings\[0\].origin.line should be an integer, not '21'"),
        (MINIMAL.replace('"cause"', '"reason"').encode(), r"findings\[0\].cause is missing"),
        (MINIMAL.replace('"chain": []', '"growth": [[1]]').encode(), "should be a list of 2"),
        (b'{"schema": 1, "verdict": "findings", "findings": []}', "its contents say 'clean'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ReportError, match=rf"bad\.json.*{cause}"):
        Report.load(tmp_path / "bad.json")


def test_missing_file_and_missing_folder_are_named(tmp_path):
    with pytest.raises(ReportError, match=r"cannot read .*absent.json: No such file"):
        Report.load(tmp_path / "absent.json")
    with pytest.raises(ReportError, match=r"cannot write .*absent/report.json: No such file"):
        REPORT.save(tmp_path / "absent" / "report.json")


def test_saving_never_shows_a_reader_half_a_report(tmp_path):
    path = tmp_path / "report.json"
    Report().save(path)
    with path.open() as reader:
        REPORT.save(path)
        assert Report.from_json(reader.read()) == Report()
    assert Report.load(path) == REPORT


def test_saving_writes_through_links_and_pipes(tmp_path):
    (tmp_path / "link.json").symlink_to("real.json")
    REPORT.save(tmp_path / "link.json")
    assert Report.load(tmp_path / "real.json") == REPORT

    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        Report().save(tmp_path / "pipe")
        assert Report.from_json(reader.read()) == Report()


def test_numerics_error_keeps_its_report_across_processes():
    error = pickle.loads(pickle.dumps(NumericsError("NaN in the loss", REPORT)))
    assert isinstance(error, FloatingPointError)
    assert isinstance(error, TensorsanError)
    assert (str(error), error.report) == ("NaN in the loss", REPORT)


def test_numerics_error_made_from_a_message_is_not_clean():
    assert NumericsError("raised again by a DataLoader").report.verdict == "incomplete"


@pytest.mark.parametrize("report", [SCAN, HEADROOM], ids=["scan", "headroom"])
def test_other_kinds_of_report_survive_saving(report):
    assert Report.from_json(report.to_json()) == report


def test_long_table_has_a_line_for_each_row_and_the_same_values():
    rows = [
        StoredTensor('100%s "a"\n', f"w{n}%d\n\udce9", "float32", (n, 2), nan=n % 2, max_abs=n / 3, finite=n != 7)
        for n in range(200)
    ]
    rows[7] = dataclasses.replace(rows[7], max_abs=math.inf, first_bad=(0, 1))
    report = Report(tensors=tuple(rows), warnings=REPORT.warnings * 200)
    text = report.to_json()
    assert json.loads(text, parse_constant=pytest.fail)["tensors"][7]["max_abs"] == "inf"
    assert len(text.splitlines()) < 430
    assert Report.from_json(text) == report
