"""`ts.headroom` on a PyTorch model that lives on a GPU."""

import pytest
import torch
from torch import nn

import tensorsan as ts


class NoisyNorm(nn.Module):
    def forward(self, x):
        return x / (x * x).amax(-1, keepdim=True).sqrt() + torch.randn_like(x)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("conversion", ["cast", "autocast"])
def test_the_module_that_overflows_is_kept(device, conversion):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), NoisyNorm(), nn.Linear(16, 16)).to(device)
    x = torch.randn(4, 16, device=device)
    assert ts.headroom(model, [(x,)], conversion=conversion).verdict == "clean"
    report = ts.headroom(model, [(x * 1000,), (x * -1000,)], conversion=conversion)
    assert (report.findings[0].origin.module, report.findings[0].origin.op) == ("1", "aten.mul")
    assert (report.headroom.keep, report.headroom.error < 0.01) == (("1",), True)
    largest = max(layer.max_abs for layer in report.headroom.layers)
    assert largest == pytest.approx(max(model[0](x * scale).square().max().item() for scale in (1000, -1000)))
