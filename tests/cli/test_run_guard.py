"""`tensorsan run --guard`, on programs that know nothing of it."""

import pytest
import torch

from commands import TENSORSAN, call, run

PROGRAM = """\
import hashlib, sys, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, divisor):
        return self.body(x) / divisor

def train(numbers):
    torch.manual_seed(0)
    model, data = Net(), torch.randn(12, 16, 4)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    for number in numbers:
        scaler.scale(model(data[number], torch.tensor(float(number != 5))).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
    print(hashlib.sha1(b"".join(each.numpy().tobytes() for each in model.state_dict().values())).hexdigest())

train(number for number in range(12) if number != 5)
if sys.argv[1:]:
    train(range(12))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    return tmp_path


def test_healthy_run_is_bit_identical(folder, capsys, monkeypatch):
    done = run("--guard", "train.py", cwd=folder)
    monkeypatch.setattr("sys.argv", ["train.py"])
    exec(PROGRAM, {"__name__": "train"})
    assert (done.status, done.report.verdict, done.stdout) == (0, "clean", capsys.readouterr().out)
    assert "The guard checked 11 steps." in done.stderr


def test_fault_stops_the_program_and_is_printed_once(folder):
    done = run("--guard", "train.py", "bad", cwd=folder)
    (finding,) = done.report.findings
    assert (done.status, finding.origin.line, finding.origin.step, finding.origin.module) == (3, 10, 5, "Net")
    assert done.stderr.count("[division_by_zero]") == 1 and "Traceback" not in done.stderr


def test_skipped_batch_is_dumped_and_is_as_if_never_seen(folder):
    done = run("--guard", "--on-fault", "skip", "--dump", "dumps", "train.py", "bad", cwd=folder)
    without, skipping = done.stdout.split()
    assert (done.status, done.report.program_status, skipping) == (3, 0, without)
    assert done.report.warnings[0].what == "the guard skipped step 5"
    assert torch.load(folder / "dumps/step-000005/batch.pt")["divisor"] == 0


def test_program_with_no_update_is_no_all_clear(tmp_path):
    (tmp_path / "infer.py").write_text("import torch; print(torch.ones(1).log() / 0)")
    done = run("--guard", "infer.py", cwd=tmp_path)
    assert (done.status, done.report.verdict) == (2, "incomplete") and "checked nothing" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--on-fault skip", "add --guard"),
        ("--max-skips 0", "add --guard"),
        ("--guard --sync", "--guard traces nothing"),
        ("--guard --on-fault drop", "raise or skip, not 'drop'"),
        ("--guard --dump train.py", "is a file"),
    ],
)
def test_wrong_options(folder, options, message):
    done = call(*TENSORSAN, "run", *options.split(), "train.py", cwd=folder)
    assert done.returncode == 2 and message in done.stderr
