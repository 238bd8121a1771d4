"""People read an op's name as they would write it, and the JSON keeps ATen's."""

import pytest
import torch
import torch.nn.functional as F

import tensorsan as ts
from tensorsan._render import plain_text
from tensorsan._render.op_names import op_name
from tensorsan._report import Ignored, Report
from tensorsan._trace.ops import listed_names


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("aten._log_softmax", "log_softmax"),
        ("aten._foreach_addcdiv_", "the division"),
        ("aten._native_batch_norm_legit_no_training", "batch_norm"),
        ("aten.linalg_cholesky_ex", "torch.linalg.cholesky"),
        ("aten._softmax_backward_data", "the backward of softmax"),
        ("aten._scaled_dot_product_flash_attention_for_cpu", "F.scaled_dot_product_attention"),
        ("aten._local_scalar_dense", "item"),
        ("mylib._fused_scan_", "mylib._fused_scan_"),
        ("ReduceMean", "ReduceMean"),
    ],
)
def test_name(op, name):
    assert op_name(op) == name


def test_most_kernels_get_the_name_of_a_public_function():
    def is_public(name):
        homes = torch, torch.Tensor, torch.linalg, torch.special, F
        last = name.split()[-1].rpartition(".")[2]
        return any(hasattr(home, last) or hasattr(home, f"{last}_") for home in homes)

    names = [op_name(f"aten.{kernel}") for kernel in listed_names()]
    assert not [name for name in names if "aten" in name or name.startswith("_")]
    assert sum(name.startswith("the ") or is_public(name) for name in names) > 0.85 * len(names)


def test_report_names_the_functions_that_were_called():
    weight = torch.nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.AdamW([weight])
    with ts.trace(on_fault="record") as trace:
        F.normalize(weight, dim=0, eps=0).nansum().backward()
        optimizer.step()
    report = Report.from_json(trace.report.to_json())
    finding = report.findings[-1]
    assert (finding.origin.op, finding.origin.function) == ("aten.div", "F.normalize")
    assert "aten." not in plain_text(report) and "F.normalize, " in plain_text(report)
    assert "the optimizer applies it (AdamW.step)" in plain_text(report)
    assert "aten.div" in plain_text(report, verbose=True)


def test_op_with_no_place_keeps_the_name_that_a_pattern_needs():
    report = Report(ignored=(Ignored(None, None, "aten.div", "masked"), Ignored("a.py", 1, "aten.div", "masked")))
    text = plain_text(report, verbose=True)
    assert "aten.div: masked" in text and "a.py:1, division: masked" in text
