"""A fault that is smaller than a quantization's rounding is found, and the rounding alone is clean."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorsan as ts
from compare.calls import assert_clean, refusal, source_of
from tensorsan._analyses.compare.outcome import Outcome
from tensorsan._compare import methods
from tensorsan._compare.unrounding import Attempt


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
    if scheme == "torch.ao":
        with warnings.catch_warnings(action="ignore"):
            model = torch.ao.quantization.quantize_dynamic(model)
    else:
        ao.quantize_(model, configs[scheme])
    program, against = (reference, model) if swapped else (model, reference)
    return ts.compare(program, (torch.randn(32, 32),), against=against)


@pytest.mark.parametrize("scheme", ["int8", "dynamic", "int4", "float8", "torch.ao"])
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
        ("int4", lambda block: block.up.weight[5, 2].add_(0.1), "1.up"),
        ("float8", lambda block: block.up.weight[5].mul_(1.2), "1.up"),
        ("dynamic", lambda block: block.down.bias[:2].zero_(), "1.down"),
        ("torch.ao", lambda block: block.down.bias[:2].zero_(), "1.down"),
    ],
)
def test_fault_within_the_rounding_is_named(scheme, spoil, module):
    report = compare_quantized(scheme, spoil)
    assert [(each.cause, each.origin.module) for each in report.findings] == [("different_computation", module)]


@pytest.mark.parametrize(
    ("spoil", "module"),
    [
        (lambda block: setattr(block.norm, "eps", 1e-3), "1.norm"),
        (lambda block: setattr(block, "after", lambda x: x + 0.002), "1"),
        (lambda block: block.up.weight.mul_(1.05), "1.up"),
    ],
)
def test_fault_is_named_by_its_trend_where_the_rounding_cannot_be_undone(spoil, module, monkeypatch):
    monkeypatch.setattr(methods, "look_without_rounding", lambda *_: Attempt(Outcome()))
    assert [each.origin.module for each in compare_quantized("int4", spoil).findings] == [module]


def rounded(weight, to_integers=torch.round):
    step = weight.abs().amax(0) / 127
    return to_integers(weight / step) * step


def floored(values):
    return (values + 0.5).floor()


def stochastic(values):
    """No shadow knows how to undo this."""
    return (values + torch.rand_like(values)).floor()


def test_step_that_the_weights_might_make_up_for_is_undecided_unless_the_rounding_is_undone(monkeypatch):
    def compare():
        return compare_quantized("int4", lambda block: setattr(block, "before", lambda x: x * 1.01))

    assert "1.01" in source_of(compare(), "different_computation")
    monkeypatch.setattr(methods, "look_without_rounding", lambda *_: Attempt(Outcome()))
    assert "only one program takes this step" in refusal(compare())


def test_layers_with_no_shared_values_between_them_are_undecided_unless_the_rounding_is_undone():
    torch.manual_seed(0)
    x, up, down, order = torch.randn(16, 32), torch.randn(32, 32), torch.randn(32, 32), torch.randperm(32)

    def compare(how):
        return ts.compare(
            lambda: F.gelu(x @ rounded(up[:, order], how)) @ rounded(down[order], how),
            against=lambda: F.gelu(x @ up) @ down,
        )

    assert_clean(compare(torch.round))
    assert_clean(compare(floored))
    assert "share no values" in refusal(compare(stochastic))


@pytest.mark.parametrize("lost", [0, 1])
def test_layer_that_is_quantized_in_the_run_must_be_exact_without_its_rounding(lost):
    torch.manual_seed(0)
    x, weight = torch.randn(32, 64), torch.randn(64, 64)

    def codes_of(values, axis):
        scale = values.abs().amax(axis, keepdim=True) / 127.5
        return (values / scale).round_().clamp_(-128, 127).to(torch.int8), scale

    def quantized():
        (rows, row_scale), (columns, column_scale) = codes_of(x, 1), codes_of(weight, 0)
        columns[7, :lost] = 0
        return torch._int_mm(rows, columns) * row_scale * column_scale

    report = ts.compare(quantized, against=lambda: x @ weight)
    assert report.verdict == ("findings" if lost else "clean"), str(report)


def test_range_that_clips_too_much_is_named_although_the_shadow_does_not_clip():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 64, 64)

    def compare(levels):
        step = weight.abs().amax(0) / levels
        return ts.compare(lambda: x @ ((weight / step).round().clamp(-8, 7) * step), against=lambda: x @ weight)

    assert_clean(compare(7.5))
    assert "clamp" in source_of(compare(15), "lost_precision")


def test_clamp_of_codes_may_stand_for_the_references_clamp():
    torch.manual_seed(0)
    x = torch.randn(64, 64)
    assert_clean(ts.compare(lambda: (x * 127).round().clamp(-127, 127) / 127, against=lambda: x.clamp(-1, 1)))


def test_results_with_one_massive_element_are_no_counterparts_for_that_alone():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 32, 32)
    x[0, 0], weight[0], weight[0, 0] = 1000, 0, 100
    step = weight.abs().amax(0) / 127

    def reference():
        # Its largest element is near that of the product with the codes.
        return x @ weight + (x.square() * 0.12).amin()

    def program():
        return (x @ stochastic(weight / step)) * step + (x * x).amin() * 0.12

    assert not ts.compare(program, against=reference).findings


def test_codes_that_are_not_the_nearest_are_undecided():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 32, 32)
    scale = weight.abs().max() / 127
    codes = (weight / scale + torch.rand(32, 32)).floor().clamp(-127, 127).to(torch.int8)
    assert "not the nearest" in refusal(ts.compare(lambda: x @ codes.float() * scale, against=lambda: x @ weight))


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
