"""The programs with known answers, compiled. It takes long: `make test-compiled` runs it."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from commands import run
from programs.test_known_answers import ANSWERS, CLEAN, FAULTS, ON_DEVICE, marked
from tensorsan._render import plain_text
from tracing import blamed

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def cases(programs):
    """answers.toml says why a program cannot be compiled, or moved to a GPU."""
    on_cpu = [each for each in programs if "eager_only" not in ANSWERS.get(each.stem, {})]
    on_gpu = [each for each in on_cpu if not {"cpu_only", "uncompiled_on_gpu"} & set(ANSWERS.get(each.stem, {}))]
    params = [pytest.param(each, "cpu", id=f"{each.stem}-cpu") for each in on_cpu]
    params += [pytest.param(each, "cuda", id=f"{each.stem}-cuda", marks=pytest.mark.gpu) for each in on_gpu]
    return pytest.mark.parametrize(("program", "device"), params)


def compiled(program, device, folder):
    return run(ON_DEVICE, device, program, "compiled", cwd=folder)


@cases(FAULTS)
def test_fault_is_blamed_on_the_same_line(program, device, tmp_path):
    traced = compiled(program, device, tmp_path)
    assert traced.report.findings, traced.stderr
    origin, text = traced.report.findings[0].origin, plain_text(traced.report)
    assert (origin.file, traced.report.unchecked) == (str(program), ()), text
    assert origin.line in marked(program, "origin"), text


@cases(CLEAN)
def test_clean_program_stays_clean(program, device, tmp_path):
    traced = compiled(program, device, tmp_path)
    assert (traced.status, traced.report.verdict) == (0, "clean"), traced.stderr


@DEVICES
def test_an_op_in_a_compiled_score_mod_is_named(device):
    q = torch.rand(1, 2, 128, 32, device=device)
    with blamed("division_by_zero") as trace:
        torch.compile(flex_attention)(q, q, q, lambda score, b, h, i, j: score / (j - i)).tolist()  # origin
    assert (trace.report.findings[0].origin.op, trace.report.unchecked) == ("aten.div", ())
