"""`tensorsan run` on the programs with known answers (see README.md)."""

import sys
import tomllib
from pathlib import Path

import pytest

from commands import call, run

HERE = Path(__file__).parent
ANSWERS = tomllib.loads((HERE / "answers.toml").read_text())
FAULTS, CLEAN, HEALTHY = (sorted((HERE / kind).glob("[!_]*.py")) for kind in ("fault", "clean", "healthy"))
MOVABLE_FAULTS = [program for program in FAULTS if "cpu_only" not in ANSWERS.get(program.stem, {})]


def each(programs):
    return pytest.mark.parametrize("program", programs, ids=[program.stem for program in programs])


def marked(program, mark):
    return {number for number, line in enumerate(program.read_text().splitlines(), 1) if line.endswith(f"# {mark}")}


def on(device, program):
    return HERE / "on_device.py", device, program


def check_fault(program, traced):
    answer = ANSWERS[program.stem]
    assert traced.status == 3, traced.stderr
    finding = traced.report.findings[0]
    origin = finding.origin
    assert origin.file and Path(origin.file).name == program.name, traced.stderr
    assert origin.line in marked(program, "origin"), traced.stderr
    assert origin.phase in answer["phase"], traced.stderr
    assert finding.cause in answer["cause"], traced.stderr
    assert answer.get("step") in ("any", origin.step), traced.stderr
    for line in marked(program, "related"):
        assert f"{program.name}:{line}" in traced.stderr, traced.stderr
    blamed = {later.origin.line for later in traced.report.findings if later.origin.file == origin.file}
    assert not blamed & marked(program, "decoy"), traced.stderr


def check_unchanged(command, folder):
    traced, plain = run(*command, cwd=folder), call(sys.executable, *command, cwd=folder)
    assert plain.returncode == 0, plain.stderr
    assert not traced.report.findings, traced.stderr
    assert traced.status == 0, traced.stderr
    assert traced.stdout == plain.stdout
    return traced


def test_every_fault_has_an_answer_and_an_origin():
    assert {program.stem for program in FAULTS if marked(program, "origin")} == set(ANSWERS)
    assert len(FAULTS) == len(ANSWERS)


@each(FAULTS)
def test_fault_is_blamed_on_its_origin(program, tmp_path):
    check_fault(program, run("--keep-going", program, cwd=tmp_path))


def test_each_fix_makes_its_fault_clean(tmp_path):
    for program in FAULTS:
        old, new = ANSWERS[program.stem]["fix"]
        source = program.read_text()
        assert source.count(old) == 1, program.name
        (tmp_path / program.name).write_text(source.replace(old, new))
    traced = run("--keep-going", HERE / "in_turn.py", *(program.name for program in FAULTS), cwd=tmp_path)
    assert (traced.status, traced.report.verdict) == (0, "clean"), traced.stderr


@each(CLEAN)
def test_clean_program_runs_as_if_unwatched(program, tmp_path):
    traced = check_unchanged([program], tmp_path)
    assert traced.report.verdict == "clean", traced.stderr


@each(HEALTHY)
def test_healthy_program_runs_as_if_unwatched(program, tmp_path):
    check_unchanged([program], tmp_path)


def test_moving_a_program_keeps_its_lines_and_values(tmp_path):
    program = HERE / "fault" / "missing_value_in_late_batch.py"
    check_fault(program, run(*on("cpu", program), cwd=tmp_path))


@pytest.mark.gpu
@each(MOVABLE_FAULTS)
def test_fault_is_blamed_on_its_origin_on_a_gpu(program, tmp_path):
    check_fault(program, run("--keep-going", *on("cuda", program), cwd=tmp_path))


@pytest.mark.gpu
@each(CLEAN)
def test_clean_program_has_no_finding_on_a_gpu(program, tmp_path):
    # Output is not compared: sums by atomic additions differ between two plain runs as well.
    traced = run(*on("cuda", program), cwd=tmp_path)
    assert (traced.status, traced.report.verdict) == (0, "clean"), traced.stderr
