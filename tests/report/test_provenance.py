"""A report says what was run, where and when."""

import datetime
import platform

import torch

import tensorsan as ts
from commands import TENSORSAN, call, run


def test_command_has_no_secret_and_the_versions_are_the_programs(tmp_path):
    (tmp_path / "train.py").write_text("import torch; torch.ones(1) + 1")
    done = run("--html", "page.html", "train.py", "--api-key", "sk-0123456789abcdefghij", "--lr", "0.1", cwd=tmp_path)
    ran = done.report.run
    assert ran.command.endswith("run --json report.json --html page.html train.py --api-key REDACTED --lr 0.1")
    assert {f"torch {torch.__version__}", f"Python {platform.python_version()}"} <= set(ran.versions) and ran.device
    assert abs(datetime.datetime.fromisoformat(ran.date) - datetime.datetime.now().astimezone()).days == 0
    for text in (call(*TENSORSAN, "show", "report.json", cwd=tmp_path).stdout, (tmp_path / "page.html").read_text()):
        assert all(fact in text for fact in (ran.command, ran.date, ran.device, *ran.versions))
        assert "sk-0123" not in text


def test_reports_of_the_library_have_it_too(tmp_path):
    torch.save(torch.ones(1), tmp_path / "weights.pt")
    with ts.trace() as trace:
        torch.ones(1) + 1
    for report in (trace.report, ts.locate(torch.log, (torch.ones(1),)), ts.scan(tmp_path / "weights.pt")):
        assert f"torch {torch.__version__}" in ts.Report.from_json(report.to_json()).run.versions
