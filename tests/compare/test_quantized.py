"""A fault that is smaller than a quantization's rounding is found, and the rounding alone is clean."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorsan as ts
from compare.calls import assert_clean, refusal, source_of


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)
        self.before = self.after = lambda x: x

    def forward(self, x):
        return x + self.after(self.down(self.before(self.act(self.up(self.norm(x))))))


def compare_quantized(scheme, spoil=lambda block: None, *, swapped=False):
    from torchao import quantization as ao

    torch.manual_seed(0)
    reference = nn.Sequential(Block(), Block()).requires_grad_(False)
    spoil((model := copy.deepcopy(reference))[1])
    configs = {
        "int8": ao.Int8WeightOnlyConfig(),
        "dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
        "int4": ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32)),
        "float8": ao.Float8WeightOnlyConfig(),
    }
    ao.quantize_(model, configs[scheme])
    program, against = (reference, model) if swapped else (model, reference)
    return ts.compare(program, (torch.randn(32, 32),), against=against)


@pytest.mark.parametrize("scheme", ["int8", "dynamic", "int4", "float8"])
def test_quantization_alone_is_only_rounding(scheme):
    assert_clean(compare_quantized(scheme, swapped=scheme == "dynamic"))


@pytest.mark.parametrize(
    ("scheme", "spoil", "module"),
    [
        ("int8", lambda block: setattr(block.norm, "eps", 0.3), "1.norm"),
        ("int4", lambda block: setattr(block.norm, "eps", 1e-3), "1.norm"),
        ("dynamic", lambda block: setattr(block.act, "approximate", "tanh"), "1.act"),
        ("int4", lambda block: setattr(block, "after", lambda x: x * 1.01), "1"),
        ("int4", lambda block: setattr(block, "after", lambda x: x + 0.002), "1"),
        ("int8", lambda block: block.down.weight.mul_(0.99), "1.down"),
        ("int4", lambda block: block.up.weight.mul_(1.05), "1.up"),
    ],
)
def test_fault_within_the_rounding_is_named(scheme, spoil, module):
    report = compare_quantized(scheme, spoil)
    assert [(each.cause, each.origin.module) for each in report.findings] == [("different_computation", module)]


def test_step_that_the_weights_might_make_up_for_is_undecided():
    report = compare_quantized("int4", lambda block: setattr(block, "before", lambda x: x * 1.01))
    assert "only one program takes this step" in refusal(report)


def rounded(weight):
    step = weight.abs().amax(0) / 127
    return (weight / step).round() * step


def test_layers_with_no_shared_values_between_them_are_undecided():
    torch.manual_seed(0)
    x, up, down, order = torch.randn(16, 32), torch.randn(32, 32), torch.randn(32, 32), torch.randperm(32)
    report = ts.compare(
        lambda: F.gelu(x @ rounded(up[:, order])) @ rounded(down[order]), against=lambda: F.gelu(x @ up) @ down
    )
    assert "share no values" in refusal(report)


def test_jax_goes_on_from_the_references_values():
    import jax.numpy as jnp

    torch.manual_seed(0)
    x, weight = map(jnp.asarray, torch.randn(2, 32, 32).div(2).numpy())

    def quantized(slope):
        hidden = x @ (jnp.round(weight * 64) / 64)
        return jnp.tanh(hidden) * slope

    def reference():
        return jnp.tanh(x @ weight)

    assert_clean(ts.compare(lambda: quantized(1.0), against=reference))
    assert "slope" in source_of(ts.compare(lambda: quantized(1.001), against=reference), "different_computation")
