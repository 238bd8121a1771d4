"""Each kind of quantizer is undone, so it is clean if healthy and hides no small fault. What is not undone says so."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import tensorsan as ts
from compare.calls import assert_clean, refusal, source_of, training

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(32, 64)


@pytest.fixture
def layer(x):
    return nn.Linear(64, 64).requires_grad_(False)


def rounding_with(to_integers):
    def quantize(layer, _):
        step = layer.weight.abs().amax(1, keepdim=True) / 127
        return lambda x: F.linear(x, to_integers(layer.weight / step) * step, layer.bias)

    return quantize


def packed(layer, _):
    groups = layer.weight.view(64, -1, 32)
    scale = (groups.amax(-1, keepdim=True) - groups.amin(-1, keepdim=True)) / 15
    zero = (-groups.amin(-1, keepdim=True) / scale).round().to(torch.uint8)
    codes = ((groups / scale).round() + zero).clamp(0, 15).to(torch.uint8)
    both = codes[..., ::2] | codes[..., 1::2] << 4

    def forward(x):
        codes = torch.stack([both & 15, both >> 4], -1).flatten(-2)
        return F.linear(x, ((codes.float() - zero.float()) * scale).flatten(1), layer.bias)

    return forward


def in_words(layer, _):
    scale, shifts = layer.weight.abs().amax(1, keepdim=True) / 7, torch.arange(0, 32, 4, dtype=torch.int32)
    words = (((layer.weight / scale).round().int() + 8).view(64, -1, 8) << shifts).sum(-1, keepdim=True).int()
    return lambda x: F.linear(x, ((words >> shifts & 15).flatten(1) - 8) * scale, layer.bias)


def torchao_int4(layer, _):
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import quantize_

    quantize_(layer, PrototypeInt4WeightOnlyConfig(group_size=32))
    return layer


def nf4(layer, _):
    from bitsandbytes.nn import Linear4bit

    quantized = Linear4bit(64, 64, quant_type="nf4", compress_statistics=False)
    quantized.load_state_dict(layer.state_dict())
    return quantized.to("cpu")


def prepared(layer, x, qconfig=None):
    model = quantization.QuantWrapper(layer)
    model.qconfig = qconfig or quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model.train(), inplace=True)(x)
    return model


def static(layer, x, qconfig=None):
    return quantization.convert(prepared(layer, x, qconfig).eval())


def decomposed(layer, x):
    model = quantize_fx.prepare_fx(nn.Sequential(layer), quantization.QConfigMapping().set_global(MIN_MAX), (x,))
    model(x)
    return quantize_fx._convert_to_reference_decomposed_fx(model)


MIN_MAX = quantization.default_per_channel_qconfig
KINDS = {
    "floor": rounding_with(lambda values: (values + 0.5).floor()),
    "away from zero": rounding_with(lambda values: (values + values.sign() / 2).trunc()),
    "by sign": rounding_with(lambda values: (values.sign() * (values.abs() + 0.5).floor()).to(torch.int8)),
    "cast": rounding_with(lambda values: (values + 128.5).to(torch.uint8).float() - 128),
    "fake": rounding_with(lambda values: torch.fake_quantize_per_tensor_affine(values, 1.0, 0, -128, 127)),
    "packed in the run": lambda layer, _: lambda x: packed(layer, x)(x),
    **{each.__name__: each for each in (packed, in_words, torchao_int4, nf4, prepared, static, decomposed)},
}


@pytest.mark.parametrize("kind", KINDS)
def test_rounding_is_clean_and_hides_no_small_fault(kind, layer, x):
    assert_clean(ts.compare(KINDS[kind](copy.deepcopy(layer), x), (x,), against=layer))
    (spoilt := copy.deepcopy(layer)).bias[3] += 0.002
    report = ts.compare(KINDS[kind](spoilt, x), (x,), against=layer)
    assert [each.cause for each in report.findings] == ["different_computation"], str(report)


def test_near_ties_of_fake_quantization_excuse_no_fault(layer, x):
    def program(x):
        # The sum rounds, so the real run and its shadow break some ties differently.
        return layer(torch.fake_quantize_per_tensor_affine(x + 4096 - 4096, 0.03, 0, -128, 127)) * 1.002

    assert "1.002" in source_of(ts.compare(program, (x,), against=layer), "different_computation")


def test_truncation_is_no_rounding(layer, x):
    assert ts.compare(rounding_with(torch.floor)(layer, x), (x,), against=layer).findings


def test_floor_that_is_no_quantization_is_left_alone(x):
    def compare(gain):
        return ts.compare(lambda: (x - x.floor()).bfloat16().sin() * gain, against=lambda: (x % 1).sin())

    assert_clean(compare(1))
    assert "gain" in source_of(compare(1.001), "different_computation")


def test_rounding_that_cannot_be_undone_is_incomplete_and_named(layer, x):
    class Stochastic(nn.Module):
        def forward(self, x):
            return (x * 30 + torch.rand_like(x)).floor() / 30

    report = ts.compare(nn.Sequential(layer, Stochastic()), (x,), against=layer)
    assert "could not be undone" in refusal(report) and report.unchecked[0].what == "the quantization in 1"


@pytest.mark.parametrize(("gain", "verdict"), [(1, "clean"), (1.07, "incomplete")])
def test_kernel_without_a_shadow_may_be_off_by_its_formats_rounding_only(gain, verdict, x):
    @torch.library.custom_op(f"compare_tests::silu_{verdict}", mutates_args=())
    def silu(x: torch.Tensor) -> torch.Tensor:
        assert x.dtype is torch.bfloat16
        return (F.silu(x.float()) * torch.ones(64).index_fill(0, torch.arange(4), gain)).bfloat16()

    assert ts.compare(silu, (x.bfloat16(),), against=F.silu).verdict == verdict


def test_training_through_fake_quantization_is_only_rounding(layer, x):
    def sgd(weights):
        return torch.optim.SGD(weights, lr=0.1)

    model = prepared(copy.deepcopy(layer.requires_grad_()), x)
    assert_clean(ts.compare(training(model, make=sgd), (x,), against=training(layer, make=sgd)))


@pytest.mark.parametrize("epsilon", [1e-5, 1e-2])
def test_batch_norm_may_be_folded_into_a_quantized_convolution(epsilon, x):
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.Hardswish()
    layers += (nn.InstanceNorm2d(8, affine=True),)
    reference, x = nn.Sequential(*layers, nn.Conv2d(8, 8, 1)).eval(), x.view(8, 4, 8, 8)
    reference[1].running_var.uniform_(0.2, 2), reference[1].running_mean.normal_(0, 0.2)
    (model := copy.deepcopy(reference))[1].eps = epsilon
    (model := quantize_fx.prepare_fx(model, quantization.QConfigMapping().set_global(MIN_MAX), (x,)))(x)
    report = ts.compare(quantize_fx.convert_fx(model), (x,), against=reference)
    assert report.verdict != "incomplete" and [each.origin.module for each in report.findings] == ["0"] * (
        epsilon > 1e-5
    )


def test_dynamic_embedding_and_lstm_are_only_rounding(x):
    reference = nn.Sequential(nn.Embedding(50, 32), nn.LSTM(32, 16, num_layers=2)).eval()
    kinds = {
        nn.Embedding: quantization.float_qparams_weight_only_qconfig,
        nn.LSTM: quantization.default_dynamic_qconfig,
    }
    tokens = torch.randint(50, (4, 3))
    assert_clean(ts.compare(quantization.quantize_dynamic(reference, kinds), (tokens,), against=reference))


def test_smoothed_weights_are_undecided(layer, x):
    factors, after = 0.5 + torch.rand(64), torch.randn(64, 32)
    weights = layer.weight.T * factors[:, None], after
    (up, up_scale), (down, down_scale) = (
        ((each / (scale := each.abs().max() / 127)).round().to(torch.int8), scale) for each in weights
    )
    report = ts.compare(
        lambda: (x / factors @ (up * up_scale)).tanh() @ (down * down_scale),
        against=lambda: (x @ layer.weight.T).tanh() @ after,
    )
    assert "smoothing" in refusal(report)


def test_static_kernel_that_saturates_is_named_on_the_cpus_where_it_does(layer, x):
    whole_range = quantization.QConfig(quantization.MinMaxObserver, quantization.default_weight_observer)
    model = static(copy.deepcopy(layer), x, whole_range)
    report = ts.compare(model, (x,), against=layer)
    if (model(x) - layer(x)).norm() < 0.02 * layer(x).norm():
        assert_clean(report)
    else:
        assert "reduce_range" in report.findings[0].fix


@pytest.mark.parametrize(
    ("largest", "row", "is_fault"),
    [(127, 1, False), (63.5, 1, False), (31, 1, False), (7, 1, False), (127 / 4, 1, True), (127, 30, True)],
)
def test_weight_whose_codes_do_not_span_their_range_is_named(largest, row, is_fault, layer, x):
    scale = layer.weight.abs().amax(1, keepdim=True) / largest
    scale[5] *= row
    codes = (layer.weight / scale).round().to(torch.int8)
    report = ts.compare(lambda x: F.linear(x, codes * scale, layer.bias), (x,), against=layer)
    assert report.verdict == ("findings" if is_fault else "clean"), str(report)
    assert all("scale is too large" in each.explanation for each in report.findings)


def test_weight_that_is_rounded_too_coarsely_in_the_run_is_named(layer, x):
    class Coarse(nn.Linear):
        def forward(self, x):
            step = self.weight.abs().max() / 30
            return F.linear(x, (self.weight / step).round().clamp(-127, 127) * step, self.bias)

    (model := Coarse(64, 64)).load_state_dict(layer.state_dict())
    assert "clamp" in source_of(ts.compare(model, (x,), against=layer), "lost_precision")


@pytest.mark.parametrize(("wider", "verdict"), [(1.5, "clean"), (3.2, "incomplete"), (8, "findings")])
def test_activations_range_that_is_too_wide_is_judged_by_its_cost(wider, verdict, layer, x):
    step = float(x.abs().max()) / 127 * wider

    def program(x):
        return layer(torch.fake_quantize_per_tensor_affine(x, step, 0, -127, 127))

    report = ts.compare(program, (x,), against=layer)
    assert report.verdict == verdict, str(report)
    assert verdict == "clean" or f"span only {1 / wider:.0%} of its range" in " ".join(str(report).split())
