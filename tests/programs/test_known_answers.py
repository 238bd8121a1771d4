"""`tensorsan run` on the programs with known answers (see README.md).

Importing PyTorch takes far longer than any of them, so most share one run, each in a process of its own.
"""

import json
import re
import sys
import tomllib
from pathlib import Path

import pytest

from commands import call, run
from tensorsan._render import plain_text
from tensorsan._report import Report
from tensorsan._tracers.replay import replay

HERE = Path(__file__).resolve().parent
IN_TURN, ON_DEVICE = HERE / "in_turn.py", HERE / "on_device.py"
ANSWERS = tomllib.loads((HERE / "answers.toml").read_text())
FAULTS, CLEAN, HEALTHY = (sorted((HERE / kind).glob("[!_]*.py")) for kind in ("fault", "clean", "healthy"))
MOVABLE_FAULTS = [program for program in FAULTS if "cpu_only" not in ANSWERS.get(program.stem, {})]
# These start processes of their own, and one runs ops in its exit handlers, which a fork would leave out.
ON_THEIR_OWN = [program for program in HEALTHY if program.stem.startswith(("compile_", "workers_"))]
IN_ONE_RUN = [program for program in HEALTHY if program not in ON_THEIR_OWN]
# One for each place from which the program has to be stopped.
STOPPED_FAULTS = [
    HERE / "fault" / f"{name}.py"
    for name in (
        "adam_eps_underflow_fp16",
        "inference_scores_overflow_into_argmax",
        "lbfgs_steps_to_negative_variance",
        "thread_pool_cosine_of_empty_query",
        "worker_standardises_blank_image",
    )
]


def each(programs):
    return pytest.mark.parametrize("program", programs, ids=[program.stem for program in programs])


def marked(program, mark):
    return {number for number, line in enumerate(program.read_text().splitlines(), 1) if line.endswith(f"# {mark}")}


def findings_of(program, report):
    return tuple(finding for finding in report.findings if str(program) in (finding.origin.file, finding.symptom.file))


def check_fault(program, findings, slack=0):
    assert findings, "no finding"
    answer, first = ANSWERS[program.stem], findings[0]
    text = plain_text(Report(findings=(first,)))
    assert first.origin.file == str(program), text
    assert first.origin.line in marked(program, "origin"), text
    assert first.origin.phase in answer["phase"], text
    assert first.cause in answer["cause"], text
    assert answer.get("step") in ("any", first.origin.step) or 0 < answer["step"] - first.origin.step <= slack, text
    shown = {int(line) for line in re.findall(rf"{re.escape(program.name)}:(\d+)", text)}
    assert marked(program, "related") <= shown, text
    blamed = {finding.origin.line for finding in findings if finding.origin.file == str(program)}
    assert not blamed & marked(program, "decoy"), plain_text(Report(findings=findings))


@pytest.fixture(scope="module")
def tapes(tmp_path_factory):
    return tmp_path_factory.mktemp("tapes")


@pytest.fixture(scope="module")
def faults_traced(tmp_path_factory, tapes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSAN_TAPES", str(tapes))
        return run("--keep-going", IN_TURN, *FAULTS, cwd=tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def clean_traced(tmp_path_factory):
    return run("--keep-going", IN_TURN, *CLEAN, cwd=tmp_path_factory.mktemp("clean"))


@pytest.fixture(scope="module")
def clean_alone(tmp_path_factory):
    return json.loads(call(sys.executable, IN_TURN, *CLEAN, cwd=tmp_path_factory.mktemp("alone")).stdout)


def test_every_fault_has_an_answer_and_an_origin():
    assert [program.stem for program in FAULTS if marked(program, "origin")] == sorted(ANSWERS)
    assert len(FAULTS) == len(ANSWERS)


@each(FAULTS)
def test_fault_is_blamed_on_its_origin(program, faults_traced):
    check_fault(program, findings_of(program, faults_traced.report))


def test_faults_are_checked_throughout(faults_traced):
    assert (faults_traced.status, faults_traced.report.unchecked) == (3, ())


def test_saved_tapes_give_the_same_reports(faults_traced, tapes):
    replays = [replay(tape) for tape in tapes.iterdir()]
    assert all(each.replayed == each.saved for each in replays)
    origins = {finding.origin for each in replays for report in each.replayed for finding in report.findings}
    assert {str(program) for program in FAULTS} <= {origin.file for origin in origins}


@each(CLEAN)
def test_clean_program_runs_as_if_unwatched(program, clean_traced, clean_alone):
    findings = findings_of(program, clean_traced.report)
    assert not findings, plain_text(Report(findings=findings))
    assert clean_alone[program.name]["status"] == 0
    assert json.loads(clean_traced.stdout)[program.name] == clean_alone[program.name]


def test_clean_programs_are_checked_throughout(clean_traced):
    assert (clean_traced.status, clean_traced.report.verdict) == (0, "clean"), clean_traced.stderr


def test_each_fix_makes_its_fault_clean(tmp_path):
    for program in FAULTS:
        old, new = ANSWERS[program.stem]["fix"]
        source = program.read_text()
        assert source.count(old) == 1, program.name
        (tmp_path / program.name).write_text(source.replace(old, new))
    traced = run("--keep-going", IN_TURN, *(program.name for program in FAULTS), cwd=tmp_path)
    assert (traced.status, traced.report.verdict) == (0, "clean"), traced.stderr
    assert not [name for name, result in json.loads(traced.stdout).items() if result["status"]], traced.stderr


@each(STOPPED_FAULTS)
def test_fault_stops_its_program(program, tmp_path):
    traced = run(program, cwd=tmp_path)
    assert (traced.status, traced.report.program_status, len(traced.report.findings)) == (3, 3, 1), traced.stderr
    assert "Traceback" not in traced.stderr
    check_fault(program, traced.report.findings)


def test_healthy_programs_run_as_if_unwatched(tmp_path):
    traced, plain = run(IN_TURN, *IN_ONE_RUN, cwd=tmp_path), call(sys.executable, IN_TURN, *IN_ONE_RUN, cwd=tmp_path)
    results = json.loads(plain.stdout)
    assert all(result["stdout"] and not result["status"] for result in results.values()), plain.stderr
    assert (traced.status, traced.report.findings) == (0, ()), traced.stderr
    assert json.loads(traced.stdout) == results, traced.stderr


@each(ON_THEIR_OWN)
def test_healthy_program_with_processes_runs_as_if_unwatched(program, tmp_path):
    traced, plain = run(program, cwd=tmp_path), call(sys.executable, program, cwd=tmp_path)
    assert plain.returncode == 0, plain.stderr
    assert (traced.status, traced.report.findings) == (0, ()), traced.stderr
    assert traced.stdout == plain.stdout


def test_moving_a_program_keeps_its_lines_and_values(tmp_path):
    program = HERE / "fault" / "missing_value_in_late_batch.py"
    check_fault(program, run(ON_DEVICE, "cpu", program, cwd=tmp_path).report.findings)


@pytest.mark.gpu
@each(MOVABLE_FAULTS)
def test_fault_is_blamed_on_its_origin_on_a_gpu(program, tmp_path):
    traced = run("--keep-going", ON_DEVICE, "cuda", program, cwd=tmp_path)
    assert traced.status == 3, traced.stdout + traced.stderr
    # A GPU sums in another order, and a slowly growing loss may overflow a step sooner.
    check_fault(program, traced.report.findings, slack=int("divergence" in ANSWERS[program.stem]["cause"]))


@pytest.mark.gpu
@each(CLEAN)
def test_clean_program_has_no_finding_on_a_gpu(program, tmp_path):
    # Output is not compared: sums by atomic additions differ between two plain runs as well.
    traced = run(ON_DEVICE, "cuda", program, cwd=tmp_path)
    assert (traced.status, traced.report.verdict) == (0, "clean"), traced.stderr
