"""The programs with known answers, compiled. It takes long: `make test-compiled` runs it."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from commands import run
from programs.test_known_answers import ANSWERS, CLEAN, FAULTS, ON_DEVICE, each, marked
from tensorsan._render import plain_text
from tracing import blamed

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def compiled(program, device, folder):
    answer = ANSWERS.get(program.stem, {})
    for obstacle in ("eager_only", *(("cpu_only", "uncompiled_on_gpu") if device == "cuda" else ())):
        if obstacle in answer:
            pytest.skip(answer[obstacle])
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


@DEVICES
def test_an_op_in_a_compiled_score_mod_is_named(device):
    q = torch.rand(1, 2, 128, 32, device=device)
    with blamed("division_by_zero") as trace:
        torch.compile(flex_attention)(q, q, q, lambda score, b, h, i, j: score / (j - i)).tolist()  # origin
    assert (trace.report.findings[0].origin.op, trace.report.unchecked) == ("aten.div", ())
