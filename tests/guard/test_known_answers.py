"""The training programs with known answers, with each loop's body under `ts.guard`."""

import sys
from pathlib import Path

import pytest

import tensorsan as ts
from commands import call
from programs.test_known_answers import ANSWERS, CLEAN, FAULTS, each, marked

IN_THE_UPDATE = {"adam_eps_underflow_fp16", "lars_trust_ratio_of_zero_gradient"}
BEFORE_THE_STEP = {
    "nan_targets_masked_after_loss": "bad_input",
    "uninitialised_router_bias": "bad_weight",
    "worker_standardises_blank_image": "bad_input",
}
# The value reaches no loss, gradient, weight or buffer; and the others have no loop (test_steps.py has a closure).
LEFT_OUT = {"ema_debiased_before_first_update", "pandas_constant_column", "lbfgs_steps_to_negative_variance"}
TRAINING = [
    program for program in FAULTS + CLEAN if ".backward()" in program.read_text() and program.stem not in LEFT_OUT
]
(OWN_SCALER,) = (program for program in CLEAN if program.stem == "hand_written_loss_scaler")


@pytest.fixture(scope="module")
def report_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    # A loss scaler of the program's own must discard the gradients of a step that it skips.
    discarding = folder / OWN_SCALER.name
    discarding.write_text(OWN_SCALER.read_text().replace("scale /= 4", "scale /= 4; opt.zero_grad()"))
    programs = [discarding if program == OWN_SCALER else program for program in TRAINING]
    done = call(sys.executable, Path(__file__).with_name("wrapped.py"), *programs, cwd=folder)
    assert "Traceback" not in done.stderr, done.stderr
    return lambda program: ts.Report.load(folder / f"{program.stem}.json")


@each([program for program in TRAINING if program in FAULTS])
def test_fault_has_the_origin_that_run_gives(program, report_of):
    (finding,), answer = report_of(program).findings, ANSWERS[program.stem]
    origin = finding.origin
    assert origin.file == str(program) and answer["step"] in ("any", origin.step)
    if program.stem in IN_THE_UPDATE:
        assert origin.phase == "optimizer" and "opt.step()" in finding.stack[-1].source
    elif program.stem in BEFORE_THE_STEP:
        assert (origin.phase, finding.cause) == ("input", BEFORE_THE_STEP[program.stem])
    else:
        assert origin.line in marked(program, "origin")
        assert origin.phase in answer["phase"] and finding.cause in answer["cause"]


@each([program for program in TRAINING if program in CLEAN])
def test_clean_program_runs_to_its_end(program, report_of):
    assert report_of(program).verdict == "clean"
