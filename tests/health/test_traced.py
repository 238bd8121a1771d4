"""Health under `ts.trace` and `tensorsan run`."""

from functools import partial
from pathlib import Path

import pytest
import torch

import tensorsan as ts
from commands import run as run_command
from health import programs
from health.programs import BF16, FAULTS, FP16, regression
from tensorsan._tracers.replay import replay

stalled = partial(regression, dtype=BF16, lr=1e-6)
harmed = partial(programs.language_model, layers=1, dtype=FP16, optimizer=partial(torch.optim.AdamW, fused=True))


def traced(run, steps=5, on_fault="record", **options):
    with ts.trace(on_fault=on_fault, **options) as trace:
        run.train(steps)
    return trace.report


def causes(report):
    return [finding.cause for finding in report.findings]


@pytest.mark.parametrize("sync", [False, True], ids=["native hook", "Python mode"])
def test_a_run_that_does_not_learn_is_a_finding_that_is_logged_and_does_not_raise(sync, caplog):
    report = traced(stalled(), on_fault="raise", sync=sync)
    (finding,) = report.findings
    assert (finding.cause, finding.origin.tensor, finding.origin.step) == ("update_lost", "0.weight", 2)
    assert finding.symptom.source == "self.optimizer.step()"
    assert caplog.text.count("[update_lost]") == 1
    assert not report.unchecked
    assert ts.Report.from_json(report.to_json()).findings[0].explanation == finding.explanation
    assert "Most of the update is lost to rounding" in report._repr_html_()


def test_harm_to_the_weights_raises_at_the_step():
    run = harmed()
    with pytest.raises(ts.NumericsError, match=r"\[oversized_step\]") as raised:
        traced(run, on_fault="raise")
    assert run.steps == 1
    assert causes(raised.value.report) == ["oversized_step", "moment_underflow"]


def test_a_nan_after_a_stall_still_raises_and_comes_first():
    with pytest.raises(ts.NumericsError, match=r"\[bad_input\]") as raised:
        traced(with_a_nan(), on_fault="raise")
    assert causes(raised.value.report) == ["bad_input", "update_lost"]


def with_a_nan():
    run, bad = stalled(), torch.full((2, 8), float("nan"))
    healthy = run.batch
    run.batch = lambda step: (bad, bad[:, :1]) if step == 4 else healthy(step)
    return run


def test_a_scaler_s_scale_is_known():
    (finding,) = traced(FAULTS["a scale that is stuck"].make(layers=1)).findings
    assert finding.fix.startswith("The loss scale is only 1e-06.")


def test_gradients_that_are_all_flushed_are_seen_at_the_cast():
    assert causes(traced(FAULTS["no scaler, every gradient zero"].make())) == ["gradient_underflow"]


@pytest.mark.parametrize("fused", [False, True])
def test_a_moment_that_overflows_is_said_once(fused):
    report = traced(regression(optimizer=partial(torch.optim.Adam, fused=fused), outlier=(7, 3e11)), 9)
    assert len(report.findings) == 1
    assert report.findings[0].origin.step == 7


def test_an_ignored_line_is_counted():
    report = traced(stalled(), ignore=["programs.py"])
    assert (report.verdict, [each.entry for each in report.ignored]) == ("clean", ["programs.py"])


def test_a_saved_tape_gives_the_same_report(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSAN_TAPES", str(tmp_path))
    traced(regression(autocast=FP16, loss_factor=1e-7))
    (tape,) = tmp_path.iterdir()
    saved, replayed = replay(tape)
    assert causes(saved[-1]) == ["gradient_underflow"]
    assert saved == replayed


def test_run_goes_on_after_a_stall_and_ends_with_3(tmp_path):
    (tmp_path / "train.py").write_text(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        "import programs\n"
        "print(len(programs.regression(dtype=programs.BF16, lr=1e-6).train(8)))\n"
    )
    done = run_command("train.py", cwd=tmp_path)
    assert (done.status, done.report.program_status, done.stdout) == (3, 0, "8\n")
    assert causes(done.report) == ["update_lost"]
    assert done.stderr.count("; going on") == 1


@pytest.mark.gpu
def test_a_trace_on_a_gpu_finds_each_fault_by_its_end():
    report = traced(programs.language_model(dtype=BF16, lr=1e-5, device="cuda"), 3)
    assert (causes(report), report.unchecked) == (["update_lost"], ())
    report = traced(programs.language_model(autocast=FP16, loss_factor=1e-6, device="cuda"))
    assert (causes(report), report.unchecked) == (["gradient_underflow"], ())
    with pytest.raises(ts.NumericsError, match=r"\[oversized_step\]"):
        traced(harmed(device="cuda"), on_fault="raise")
