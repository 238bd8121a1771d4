"""The programs with known answers, compiled. It takes long: `make test-compiled` runs it."""

import pytest
from test_known_answers import ANSWERS, CLEAN, FAULTS, ON_DEVICE, each, marked

from commands import run
from tensorsan._render import plain_text

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def compiled(program, device, folder):
    if device == "cuda" and (why := ANSWERS.get(program.stem, {}).get("cpu_only")):
        pytest.skip(why)
    if why := ANSWERS.get(program.stem, {}).get("eager_only"):
        pytest.skip(why)
    return run(ON_DEVICE, device, program, "compiled", cwd=folder)


@DEVICES
@each(FAULTS)
def test_fault_is_blamed_on_the_same_line(program, device, tmp_path):
    traced = compiled(program, device, tmp_path)
    assert traced.report.findings, traced.stderr
    origin, text = traced.report.findings[0].origin, plain_text(traced.report)
    assert (origin.file, traced.report.unchecked) == (str(program), ()), text
    assert origin.line in marked(program, "origin"), text


@DEVICES
@each(CLEAN)
def test_clean_program_stays_clean(program, device, tmp_path):
    traced = compiled(program, device, tmp_path)
    assert (traced.status, traced.report.verdict) == (0, "clean"), traced.stderr
