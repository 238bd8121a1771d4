"""The dump: whole or absent, versioned, and good without tensorsan."""

import json
import resource
import runpy
import signal

import pytest
import torch

import tensorsan as ts
from guard.training import Run, batches, failure


def reproduce(folder, capsys):
    script = folder / "reproduce.py"
    assert "import tensorsan" not in script.read_text() and len(script.read_text().splitlines()) < 20
    runpy.run_path(str(script))
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "shown"),
    [("forward", "output 0: 1 of 1 values"), ("backward", "output 0: 16 of 16 values"), ("input", "1 of 64 values")],
)
def test_dump_reproduces_the_origin(device, fault, shown, tmp_path, capsys):
    run = Run(device, dropout=0.5)
    step, (good, bad) = run.guard(dump=tmp_path / "dumps")(run.step), batches(2, device, **{fault: 1})
    step(good)
    random, before = torch.get_rng_state(), run.state()
    report = failure(step, bad)
    (folder,) = (tmp_path / "dumps").iterdir()
    assert folder.name == "step-000001" and str(folder) in report.warnings[0].what and run.state() == before
    manifest = json.loads((folder / "dump.json").read_text())
    assert manifest["version"] == 1 and {*manifest["files"], "dump.json"} == {file.name for file in folder.iterdir()}
    assert ts.Report.load(folder / "report.json").findings[0].origin == report.findings[0].origin
    torch.testing.assert_close(torch.load(folder / "batch.pt")["batch['x']"], bad["x"], equal_nan=True)
    assert torch.equal(torch.load(folder / "random.pt")["cpu"], random)
    assert shown in reproduce(folder, capsys)


def test_operand_is_saved_before_the_op_overwrites_it(tmp_path, capsys):
    step = ts.guard(dump=tmp_path)(lambda x: (x - 1).sqrt_())
    for guarded in (step, step, ts.guard(dump=tmp_path)(torch.log)):
        failure(guarded, torch.tensor([5.0, 0.0]))
    assert sorted(folder.name for folder in tmp_path.iterdir()) == ["step-000000", "step-000000.2", "step-000001"]
    assert torch.load(tmp_path / "step-000000" / "operands.pt")["args"][0].tolist() == [4, -1]
    assert "output 0: 1 of 2 values" in reproduce(tmp_path / "step-000000", capsys)


def test_names_stay_text_in_the_script(tmp_path, capsys):
    name = "'''\"\"\"\nraise SystemExit\n{x}\x1b[2Jé"
    failure(ts.guard(dump=tmp_path)(lambda batch: {name: batch[name] * 2}), {name: torch.tensor([torch.nan, 1])})
    shown = reproduce(tmp_path / "step-000000", capsys)
    assert "raise SystemExit" in shown and "\x1b" not in shown and "1 of 2 values" in shown


def test_full_disk_does_not_hide_the_finding(tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        report = failure(ts.guard(dump=tmp_path)(torch.log), -torch.ones(1 << 19))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert report.findings[0].cause == "domain_error" and "no dump could be written" in report.warnings[0].what
    assert not list(tmp_path.iterdir())
