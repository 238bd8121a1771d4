"""What cannot be compared is never only rounding."""

import numpy as np
import pytest
import torch

import tensorsan as ts
from compare.calls import refusal


def test_shadow_that_does_not_fit_says_so(monkeypatch):
    monkeypatch.setattr("tensorsan._frontends.torch.results.shadows.free_host_bytes", lambda: 1 << 20)
    x = torch.randn(8, 16).bfloat16()
    assert "does not fit in memory" in refusal(ts.compare(torch.tanh, (x,), against="float32"))
    report = ts.compare(lambda x: x.tanh() * 2, (x,), against=torch.tanh)
    assert report.findings and "does not fit in memory" in report.unchecked[0].why


def fails(x):
    raise KeyError("no such layer")


@pytest.mark.parametrize(
    ("program", "against", "why"),
    [
        (torch.tanh, fails, "the reference failed: it raised KeyError: 'no such layer'"),
        (lambda x: x.tanh()[:3], torch.tanh, "other shapes"),
        (lambda x: x.tanh().T, torch.tanh, "other shapes"),
        (lambda x: None, torch.tanh, "the program computed nothing"),
        (lambda x: [x.tanh(), None][1], torch.tanh, "gave out no value"),
        (torch.tanh, "float32", "against float64"),
        (torch.tanh, "eager", "no compiled code"),
        (torch.tanh, "cpu", "nothing on a GPU"),
        (lambda x: torch.arange(128.0).view(8, 16).sin(), lambda x: x.exp(), "nothing in common"),
        (
            lambda x: x + torch.randn(8, 16, generator=torch.Generator().manual_seed(1)),
            lambda x: x + torch.randn(8, 16, generator=torch.Generator().manual_seed(2)),
            "different random numbers, first in randn",
        ),
        (
            lambda x: x + torch.from_numpy(np.random.default_rng(1).random((8, 16))),
            lambda x: x + torch.from_numpy(np.random.default_rng(2).random((8, 16))),
            "different data: a float64 input of shape [8, 16]",
        ),
        (lambda x: x + torch.from_numpy(np.random.default_rng().random(16)), "itself", "different data"),
    ],
)
def test_bad_input_is_refused(program, against, why):
    torch.manual_seed(0)
    assert why in refusal(ts.compare(program, (torch.randn(8, 16),), against=against))


def test_wrong_arguments_are_type_errors():
    with pytest.raises(TypeError, match="or one of float32, float64"):
        ts.compare(torch.tanh, (torch.ones(2),), against="float16")
    with pytest.raises(TypeError, match=r"write \(x,\)"):
        ts.compare(torch.tanh, torch.ones(2), against="float32")


def test_nan_in_either_run_is_reported_as_a_trace_would(device):
    x = torch.randn(64, device=device)
    first = ts.compare(torch.log, (x,), against=torch.tanh).findings[0]
    assert (first.origin.op, first.difference) == ("aten.log", None)
    first = ts.compare(torch.tanh, (x,), against=torch.log).findings[0]
    assert first.origin.op == "aten.log" and first.symptom.what.startswith("In the reference: NaN")


def test_one_result_of_another_shape_is_refused_although_the_rest_agree():
    report = ts.compare(lambda x: (x.sin(), x.cos()[1:]), (torch.randn(8, 16),), against=lambda x: (x.sin(), x.cos()))
    assert "other shapes" in refusal(report)
