"""An output replaces only an earlier output, and a command that fails leaves no earlier all-clear."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from commands import PATIENCE, TENSORSAN
from samples import REPORT
from tensorsan._cli import main
from tensorsan._files import counting
from tensorsan._render.html import html_page
from tensorsan._report import Report, ReportError

CLEAN_PAGE = html_page(Report())
FIRST_RELEASE = sorted((Path(__file__).parents[1] / "release/schema_1").glob("*.json"))


@pytest.fixture
def tensorsan(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with a healthy checkpoint and earlier all-clears. Gives its status and stderr."""
    monkeypatch.chdir(tmp_path)
    Path("ckpt").mkdir()
    np.save("ckpt/w.npy", np.ones(2))
    Path("train.py").write_text("open('started', 'w')")
    Report().save("r.json")
    Path("r.html").write_text(CLEAN_PAGE, encoding="utf-8")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["tensorsan", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr().err

    return run


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "scan --json ckpt/config.json ckpt/w.npy",
        "scan ckpt --json link.json",
        "scan ckpt --html index.html",
        "scan ckpt --html r.json",
        "scan ckpt --json r.html",
        "scan ckpt --json ckpt/empty.safetensors",
        "scan r.json ckpt --json ./r.json",
        "explain 700 --json ckpt/config.json",
        "explain r.json --json r.json",
        "show r.json --html index.html",
        "show --json r.json",
        "headroom model.onnx --inputs r.json --json r.json",
        "run --json ckpt/config.json train.py",
        "run --json r.json train.py --baseline=ckpt/../r.json",
        "run --json r.json train.py hard.json",
        "run --json new.json train.py --out new.json",
        "run --bogus train.py --json r.json",
        "run -vm absent --json r.json",
        "scan ckpt --json loop",
    ],
)
def test_what_is_no_earlier_output_or_is_read_stays(tensorsan, line):
    Path("ckpt/config.json").write_text('{"schema": 1, "hidden_size": 64}')
    Path("ckpt/empty.safetensors").touch()
    Path("index.html").write_text("<!doctype html>\n<title>My notes on tensorsan</title>")
    Path("link.json").symlink_to("ckpt/config.json")
    Path("loop").symlink_to("loop")
    Path("hard.json").hardlink_to("r.json")
    before = contents()
    assert tensorsan(line)[0] == 2
    assert contents() == before


def test_save_replaces_only_a_report(tmp_path):
    (path := tmp_path / "config.json").write_text('{"lr": 1}')
    with pytest.raises(ReportError, match=r"config\.json: it exists, and is not a JSON report"):
        REPORT.save(path)
    assert path.read_text() == '{"lr": 1}'
    sorted_keys = json.dumps(json.loads(Report().to_json()), sort_keys=True).encode("utf-16")
    for earlier in (b"", sorted_keys, b'{"schema": 1, "statuses": []}', *map(Path.read_bytes, FIRST_RELEASE)):
        path.write_bytes(earlier)
        REPORT.save(path)
        assert Report.load(path) == REPORT


def test_earlier_outputs_are_replaced_and_keep_their_permissions(tensorsan):
    os.chmod("r.json", 0o600)
    os.chmod("r.html", 0o664)
    owner = (12, 34) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown("r.json", *owner)
    assert tensorsan("scan . --json r.json --html r.html") == (0, "")
    assert Report.load("r.json").tensors and "Healthy" in Path("r.html").read_text(encoding="utf-8")
    assert [os.stat(name).st_mode & 0o777 for name in ("r.json", "r.html")] == [0o600, 0o664]
    assert (os.stat("r.json").st_uid, os.stat("r.json").st_gid) == owner


@pytest.mark.parametrize(
    "line",
    [
        "run {} absent.py",
        "run {}",
        "run --bogus 5 {} train.py",
        "run --from-step x {} train.py",
        "--strict run {} train.py",
        "{} train.py",
        "scna ckpt {}",
        "run absent.onnx {}",
        "scan {}",
        "scan ckpt --fits nothing {}",
        "scan ckpt {} --include",
        "headroom absent.onnx {}",
        "headroom absent.onnx --dtype int8 {}",
    ],
)
def test_failed_command_leaves_no_all_clear(tensorsan, line):
    assert tensorsan(line.format("--json r.json --html=r.html"))[0] == 2
    assert Report.load("r.json").verdict == "incomplete"
    assert Path("r.html").read_text(encoding="utf-8") == html_page(Report.load("r.json"))


def test_show_explain_and_a_refused_other_file_leave_none_either(tensorsan):
    assert tensorsan("show absent.json --html r.html")[0] == 2
    assert "the command failed" in Path("r.html").read_text(encoding="utf-8")
    assert tensorsan("scan ckpt --html train.py --json r.json")[0] == 2
    assert Report.load("r.json").verdict == "incomplete"
    assert tensorsan("explain --library nothing 700 --json r.json")[0] == 2
    assert Path("r.json").read_text() == ""


def test_interrupted_scan_leaves_no_all_clear_and_help_changes_nothing(tensorsan, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    assert tensorsan("scan --json r.json --help")[0] == 0
    assert Report.load("r.json").verdict == "clean"
    monkeypatch.setattr(counting, "count", interrupt)
    assert tensorsan("scan ckpt --json r.json")[0] == 130
    assert Report.load("r.json").verdict == "incomplete"


def test_file_that_the_program_makes_meanwhile_stays(tensorsan):
    wait_for_the_launcher = "while 'before the program ended' not in open('r.json').read(): pass"
    Path("train.py").write_text(f"{wait_for_the_launcher}\nopen('r.json', 'w').write('results')")
    status, errors = tensorsan("run --json r.json train.py")
    assert (status, Path("r.json").read_text()) == (2, "results")
    assert "will not write the report to r.json: it exists" in errors


def test_explain_saves_no_secret_of_a_log(tensorsan):
    Path("log").write_text("RuntimeError: CUDA error: out of memory while fetching https://me:SECRET@host/w.pt\n")
    assert tensorsan("explain log --json r.json")[0] == 0
    assert "https://me:REDACTED@host" in json.loads(Path("r.json").read_text())["statuses"][0]["quotes"][0]


def test_dev_stdout_is_written_to_and_not_replaced(tensorsan):
    Path("log").write_text("earlier lines\n")
    with open("log", "a") as log:
        subprocess.run([*TENSORSAN, "scan", "ckpt", "--json", "/dev/stdout"], stdout=log, check=True, timeout=PATIENCE)
    earlier, _, added = Path("log").read_text().partition("\n")
    assert (earlier, Report.from_json(added).verdict) == ("earlier lines", "clean")
