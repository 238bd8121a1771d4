"""A PyTorch callable against its own shadow."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorsan as ts
from compare.calls import Attention, assert_clean, mlp, source_of, training


def test_cancellation_is_named_and_proved(device):
    def spread(x):
        scaled = x * 1.5
        squares = scaled.square().mean(-1)
        return squares - scaled.float().mean(-1).square()

    x = (30 + torch.randn(16, 64, device=device)).bfloat16()
    report = ts.compare(spread, (x,), against="float32")
    assert "squares = " in source_of(report, "lost_precision")
    assert "the error falls from" in report.findings[0].difference.proof
    assert report.comparison.runs <= 5
    assert sum(point.is_origin for point in report.comparison.curve) == 1


def test_suppressed_line_is_not_blamed_and_hides_no_other(device):
    def two_faults(x):
        first = (x + 300) - 300
        second = (x.flip(0) + 200) - 200
        return first + second

    x = torch.randn(64, device=device).bfloat16()
    line = two_faults.__code__.co_firstlineno
    report = ts.compare(two_faults, (x,), against="float32", ignore=[f"{__file__}:{line + 1}"])
    assert "second = " in source_of(report, "lost_precision")
    both = [f"{__file__}:{line + offset}" for offset in (1, 2)]
    assert_clean(ts.compare(two_faults, (x,), against="float32", ignore=both))


def test_limits_of_the_format_are_widened_too(device):
    def guarded(x):
        return x.float().square().clamp(max=torch.finfo(x.dtype).max).sqrt()

    x = (400 * torch.randn(64, device=device)).half()
    assert "clamp" in source_of(ts.compare(guarded, (x,), against="float32"), "lost_precision")


def test_integers_have_shadows(device):
    table = torch.randn(4000, 8, device=device)

    def look_up(positions):
        index = positions.bfloat16().long()
        return table[index]

    report = ts.compare(look_up, (torch.arange(3000.0, 3064, device=device),), against="float32")
    assert "index = " in source_of(report, "lost_precision")


def test_masked_result_does_not_drown_an_error(device):
    def scores(x):
        shifted = (x + 300) - 300
        return shifted.masked_fill(torch.arange(64, device=x.device) > 40, -1e9)

    report = ts.compare(scores, (torch.randn(4, 64, device=device).bfloat16(),), against="float32")
    assert "shifted = " in source_of(report, "lost_precision")


@pytest.mark.parametrize("groups", [4, 2])
def test_fused_attention_and_its_gradients_have_shadows(device, groups):
    train = training(Attention(True, groups).to(device), autocast=torch.bfloat16)
    report = ts.compare(train, (torch.randn(2, 32, 64, device=device),), against="float32")
    assert_clean(report)
    errors = {each.kind: each.error for each in report.comparison.compared}
    assert 1e-4 < errors["gradient"] < 0.05 and {"loss", "update"} <= set(errors)


def test_errors_pass_through_attention_with_dropout(device):
    def attend(x):
        keys = (x + 40) - 40
        mixed = F.scaled_dot_product_attention(x, keys, keys, dropout_p=0.1)
        return torch.autograd.grad(mixed.float().square().sum(), x)

    x = torch.randn(2, 2, 32, 64, device=device).bfloat16().requires_grad_()
    assert_clean(ts.compare(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), (x,), against="float32"))
    assert "keys = " in source_of(ts.compare(attend, (x,), against="float32"), "lost_precision")


def test_dropout_convolutions_and_recurrent_layers_have_shadows(device):
    layers = nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(14, 8), nn.LSTM(8, 8)
    model = nn.Sequential(*layers).to(device, torch.bfloat16)
    report = ts.compare(lambda x: model(x)[0], (torch.randn(6, 4, 16, device=device).bfloat16(),), against="float32")
    assert_clean(report)
    assert 1e-4 < report.comparison.compared[0].error < 0.03


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_updates_that_round_away_are_named(device, options):
    train = training(mlp(device).bfloat16(), make=lambda weights: torch.optim.AdamW(weights, lr=1e-5, **options))
    report = ts.compare(train, (torch.randn(8, 16, device=device),), against="float32")
    assert "optimizer.step()" in source_of(report, "lost_precision")
    assert "float32" in report.findings[0].fix


def test_sparse_gradients_have_shadows(device):
    table = nn.Embedding(20, 8, sparse=True).to(device)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)

    def train(tokens):
        table(tokens).tanh().sum().backward()
        optimizer.step()

    report = ts.compare(train, (torch.randint(20, (32,), device=device),), against="float64")
    assert_clean(report)
    assert 0 < next(each.error for each in report.comparison.compared if each.kind == "gradient") < 1e-5


@pytest.mark.parametrize(
    "give_out",
    [lambda values: torch.save(values, io.BytesIO()), lambda values: [each.mean().item() for each in values]],
)
def test_large_output_hides_no_wrong_one_from_the_same_line(give_out):
    def program(x):
        variance = x.square().mean(-1) - x.mean(-1).square()
        give_out([x * 1000, variance])

    torch.manual_seed(0)
    x = (100 + 0.5 * torch.randn(8, 64)).bfloat16()
    assert "variance = " in source_of(ts.compare(program, (x,), against="float32"), "lost_precision")


def test_value_that_is_zero_but_for_rounding_is_a_warning():
    def program(x):
        normed = F.layer_norm(x, (64,))
        return normed, normed.mean(-1)

    torch.manual_seed(0)
    report = ts.compare(program, (torch.randn(16, 64),), against="float64")
    assert_clean(report)
    assert ["zero but for rounding" in note.what for note in report.warnings] == [True]
