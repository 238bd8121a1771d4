"""`tensorsan show`, and how a report looks on a terminal and in a log."""

import re
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest

from commands import TENSORSAN, Terminal, call
from samples import FINDING, REPORT
from tensorsan._cli.report_files import save_report
from tensorsan._invocation import as_command
from tensorsan._render import plain_text
from tensorsan._render.html import html_page
from tensorsan._report import Report, ReportError

COLOUR = re.compile(r"\x1b\[[0-9;]*m")
LONG_COMMAND = "tensorsan run --eager train.py" + " --option value" * 20
AWKWARD = replace(
    FINDING,
    origin=replace(FINDING.origin, module="[red]层[/red]:smile:\x1b[2J"),
    explanation="word " * 60,
    rerun=LONG_COMMAND,
)


def show(report, folder, *options, **variables):
    report.save(folder / "report.json")
    return call(*TENSORSAN, "show", "report.json", *options, cwd=folder, **variables)


def show_on_terminal(folder, **variables):
    Report(findings=(AWKWARD,)).save(folder / "report.json")
    with Terminal(*TENSORSAN, "show", "report.json", cwd=folder, COLUMNS="80", **variables) as terminal:
        return terminal.read()


@pytest.mark.parametrize(
    ("report", "status"), [(Report(findings=(AWKWARD,)), 3), (Report(unchecked=REPORT.unchecked), 2), (Report(), 0)]
)
def test_log_gets_the_plain_text_and_the_verdict_is_the_status(tmp_path, report, status):
    done = show(report, tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (status, plain_text(report) + "\n", "")


def test_verbose(tmp_path):
    assert show(REPORT, tmp_path, "--verbose").stdout == plain_text(REPORT, verbose=True) + "\n"


def test_terminal_gets_colour_and_folded_prose_but_whole_commands(tmp_path):
    shown = show_on_terminal(tmp_path)
    text = COLOUR.sub("", shown)
    assert text != shown
    assert r"[red]层[/red]:smile:\x1b[2J" in text
    assert LONG_COMMAND in text
    assert max(len(line) for line in text.splitlines() if "word" in line) <= 80


def test_no_color(tmp_path):
    assert "\x1b" not in show_on_terminal(tmp_path, NO_COLOR="1")


def test_output_that_cannot_hold_a_name_gets_it_escaped(tmp_path):
    assert r"[red]\u5c42" in show(Report(findings=(AWKWARD,)), tmp_path, PYTHONIOENCODING="ascii").stdout


def test_bad_file_gets_one_line(tmp_path):
    done = call(*TENSORSAN, "show", "absent.json", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, "tensorsan: cannot read absent.json: No such file or directory\n")


def test_version(tmp_path):
    assert call(*TENSORSAN, "--version", cwd=tmp_path).stdout == f"tensorsan {version('tensorsan')}\n"


def test_html_is_written_beside_the_usual_output(tmp_path):
    done = show(REPORT, tmp_path, "--html", "page.html")
    with as_command():
        assert (done.returncode, done.stdout) == (3, plain_text(REPORT) + "\n")
        assert (tmp_path / "page.html").read_text(encoding="utf-8") == html_page(REPORT)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--html", "absent/page.html"], "cannot write the report to absent/page.html: No such file"),
        (["--html", "model.safetensors"], "model.safetensors: it exists, and is not a page of tensorsan's"),
        (["--json", "model.safetensors"], "model.safetensors: it exists, and is not a JSON report of tensorsan's"),
        (["--html", "out", "--json", "./out"], "--json and --html both name out"),
    ],
)
def test_bad_place_for_a_report_is_refused_before_the_program_starts(tmp_path, options, cause):
    weights = (123).to_bytes(8, "little") + b"{}"
    (tmp_path / "model.safetensors").write_bytes(weights)
    done = call(*TENSORSAN, "run", *options, "touch", "started", cwd=tmp_path)
    assert done.returncode == 2
    assert cause in done.stderr
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model.safetensors": weights}


def test_missing_extra_is_refused_with_its_install_command(tmp_path):
    without_jinja = "import sys, tensorsan._cli; sys.modules['jinja2'] = None; tensorsan._cli.main()"
    done = call(sys.executable, "-c", without_jinja, "show", "absent.json", "--html", "page.html", cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr == "tensorsan: the HTML report needs the html extra: pip install jinja2 pygments\n"


def test_page_is_written_even_if_the_json_cannot_be(tmp_path):
    with pytest.raises(ReportError, match=r"gone/report\.json"):
        save_report(REPORT, json=tmp_path / "gone" / "report.json", html=tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == html_page(REPORT)


def test_show_opens_a_dumps_folder(tmp_path):
    done = call(*TENSORSAN, "show", Path(__file__).parents[1] / "guard/dumps/version-1", cwd=tmp_path)
    assert done.returncode == 3
    assert "born as NaN at train.py:11" in done.stdout


def test_help_shows_no_python_type_and_cuts_no_summary(tmp_path):
    assert "...\n" not in call(*TENSORSAN, "--help", cwd=tmp_path).stdout.partition("Commands:")[2]
    shown = call(*TENSORSAN, "headroom", "--help", cwd=tmp_path).stdout
    assert shown.startswith("Usage: tensorsan headroom [OPTIONS] MODEL\n")
    assert "<path>" not in shown


@pytest.mark.parametrize("inputs", [["0.npz", "1.npz"], ["0.npz", "--inputs", "1.npz"], ["."]])
def test_many_batches_for_run_are_refused_with_the_reason(tmp_path, inputs):
    done = call(*TENSORSAN, "run", "model.onnx", "--inputs", *inputs, cwd=tmp_path)
    assert done.returncode == 2
    assert "`run` takes one file of inputs" in done.stderr


@pytest.mark.parametrize("option", ["--json", "--html"])
def test_a_report_never_replaces_the_written_model(tmp_path, option):
    done = call(*TENSORSAN, "headroom", "model.onnx", "--write", "out", option, "./out", cwd=tmp_path)
    assert done.returncode == 2
    assert "--write and the report both name out" in done.stderr
