"""One PyTorch callable against another."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorsan as ts
from compare.calls import Attention, assert_clean, mlp, refusal, source_of, training


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_attention_is_only_rounding_until_its_scale_is_wrong(device, dtype):
    reference = nn.Sequential(Attention(False), Attention(False), Attention(False)).to(device)
    model = copy.deepcopy(reference).to(dtype)
    for layer in model:
        layer.fused = True
    x = torch.randn(2, 16, 64, device=device)
    assert_clean(ts.compare(lambda x: model(x.to(dtype)), (x,), against=reference))
    model[1].scale = 0.24
    report = ts.compare(lambda x: model(x.to(dtype)), (x,), against=reference)
    assert "scaled_dot_product_attention" in source_of(report, "different_computation")
    assert report.findings[0].origin.module == "1"
    assert "0.96 times" in report.findings[0].difference.how


@pytest.mark.parametrize(
    ("change", "how"),
    [
        (lambda y: y * 3, "3 times"),
        (lambda y: y + 0.25, "plus 0.25"),
        (lambda y: y.T, "transposed"),
        (lambda y: y.flip(0), "another order"),
        (
            lambda y: y * torch.where(torch.arange(16, device=y.device) == 5, 1.5, 1.0)[:, None],
            "1 of 16 rows differ: [5]",
        ),
    ],
)
def test_plain_relations_are_put_in_words(device, change, how):
    report = ts.compare(lambda x: change(x.tanh()), (torch.randn(16, 16, device=device),), against=torch.tanh)
    assert how in report.findings[0].difference.how, str(report)


def test_one_wrong_weight_is_a_finding_and_all_wrong_are_other_weights(device):
    reference, x = mlp(device), torch.randn(8, 16, device=device)
    model = copy.deepcopy(reference)
    with torch.no_grad():
        model[3].weight[0] *= 2
    origin = ts.compare(model, (x,), against=reference).findings[0].origin
    assert (origin.module, origin.tensor) == ("3", "3.weight")
    assert "different weights" in refusal(ts.compare(mlp(device), (x,), against=reference))


def test_one_wrong_token_among_many_counts(device):
    tokens = torch.randint(10**6, 10**7, (4096,), device=device)
    wrong = lambda tokens: tokens + (torch.arange(4096, device=device) == 7)  # noqa: E731
    assert ts.compare(wrong, (tokens,), against=lambda tokens: tokens + 0).verdict == "findings"


def test_transposed_gradient_of_the_same_weight_is_found(device):
    class Wrong(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: weight * 1)
        backward = staticmethod(lambda ctx, gradient: gradient.T * 1)

    weight, x = torch.randn(8, 8, device=device, requires_grad=True), torch.randn(4, 8, device=device)
    report = ts.compare(
        lambda: (x @ Wrong.apply(weight)).tanh().sum().backward(), against=lambda: (x @ weight).tanh().sum().backward()
    )
    assert "gradient.T" in source_of(report, "different_computation")


def test_program_that_is_right_but_too_narrow_loses_precision(device):
    def variance(x):
        return x.square().mean(-1) - x.mean(-1).square()

    x = 30 + torch.randn(16, 64, device=device)
    report = ts.compare(lambda x: variance(x.bfloat16()), (x,), against=lambda x: x.var(-1, correction=0))
    assert "x.square()" in source_of(report, "lost_precision")


def masked(x, fill, rows=slice(0, 3)):
    y = x.tanh()
    y[rows] = fill
    return y


def in_file(x):
    np.save(io.BytesIO(), x)
    return x[0, 0] * 0


@pytest.mark.parametrize(
    ("program", "against"),
    [
        (lambda x: (x.sin(), x.cos()), lambda x: (x.cos(), x.sin())),
        (lambda x: {"mean": x.std(), "std": x.mean()}, lambda x: {"mean": x.mean(), "std": x.std()}),
        (lambda x: x.double().exp() * 3e40, lambda x: x.double().exp() * 1e40),
        (lambda x: masked(x, torch.inf), lambda x: masked(x, -torch.inf)),
        (lambda x: masked(x * 0, -1e9, slice(1, 4)), lambda x: masked(x * 0, -1e9)),
        (lambda x: masked(x, -1e10, (0, 0)), lambda x: masked(x, -1e5, (0, 0))),
        (lambda x: (x * 0 + 10**6).int() + (x == x.max()), lambda x: (x * 0 + 10**6).long()),
        (lambda x: x.mul_(2).sum() * 0, lambda x: x.mul_(3).sum() * 0),
        (lambda x: in_file(x * 2), lambda x: in_file(x * 3)),
        (lambda x: (x * 1e-3).to(torch.float8_e4m3fn).float(), "float32"),
    ],
)
def test_difference_that_is_easy_to_miss_is_found(program, against):
    torch.manual_seed(0)
    assert ts.compare(program, (torch.randn(8, 16),), against=against).verdict == "findings"


@pytest.mark.parametrize(
    ("program", "against"),
    [
        (lambda x: masked(x, -1e9, (..., slice(3))), lambda x: masked(x, -torch.inf, (..., slice(3)))),
        (lambda x: x.tanh().numpy() * 2, lambda x: (x.tanh() * 2).numpy()),
        (lambda x: torch.linalg.svd(x, full_matrices=False), "float64"),
        (lambda x: torch.func.hessian(lambda row: row.sin().prod())(x[0]), "float64"),
        (lambda x: nn.LazyLinear(4)(x), "float64"),
    ],
)
def test_healthy_program_that_is_easy_to_misjudge_is_clean(program, against):
    torch.manual_seed(0)
    assert_clean(ts.compare(program, (torch.randn(8, 16),), against=against))


def test_steps_by_hand_are_those_of_an_optimizer(device):
    model = mlp(device)

    def by_hand(x):
        for _ in range(3):
            model.zero_grad()
            model(x).square().mean().backward()
            for weight in model.parameters():
                weight.data = weight.data - 0.1 * weight.grad

    reference = training(model, 3, lambda weights: torch.optim.SGD(weights, lr=0.1))
    report = ts.compare(by_hand, (torch.randn(8, 16, device=device),), against=reference)
    assert_clean(report)
    assert {each.kind for each in report.comparison.compared} == {"loss", "gradient", "update"}


@pytest.mark.parametrize(("scale", "fused"), [(1000.0, False), (2.0**24, False), (2.0**24, True)])
def test_loss_scaler_is_no_difference_even_if_it_skips_steps(device, scale, fused):
    model = mlp(device)

    def scaled(x):
        optimizer, scaler = (
            torch.optim.SGD(model.parameters(), lr=0.1, fused=fused),
            torch.amp.GradScaler(device, scale),
        )
        for _ in range(10):
            with torch.autocast(device, torch.float16):
                loss = model(x).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    reference = training(model, 10, lambda weights: torch.optim.SGD(weights, lr=0.1))
    report = ts.compare(scaled, (torch.randn(8, 16, device=device),), against=reference)
    assert_clean(report)
    assert any("skips" in note.what for note in report.warnings) == (scale > 1000)


@pytest.mark.parametrize("initial", [torch.randn, torch.zeros])
@pytest.mark.parametrize("wrong", [lambda a, b: (b, a), lambda a, b: (a.T * 1, b)])
def test_each_gradient_is_compared_with_that_of_its_own_weight(initial, wrong):
    class Wrong(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: (a * 1, b * 1))
        backward = staticmethod(lambda ctx, a, b: wrong(a, b))

    torch.manual_seed(0)
    a, b, x = initial(8, 8, requires_grad=True), initial(8, 8, requires_grad=True), torch.randn(4, 8)

    def loss(a, b):
        return (x @ a + x.sin() @ b + x).tanh().sum()

    assert ts.compare(lambda: loss(*Wrong.apply(a, b)).backward(), against=lambda: loss(a, b).backward()).findings


@pytest.mark.parametrize(
    ("choose", "verdict"),
    [
        (lambda scores: scores.topk(2).indices, "clean"),
        (lambda scores: scores.topk(2, largest=False).indices, "findings"),
        (lambda scores: (scores.topk(2).indices + 1) % 16, "findings"),
    ],
)
def test_quantization_excuses_a_near_tie_but_no_wrong_choice(choose, verdict):
    torch.manual_seed(0)
    x, router, experts = torch.randn(256, 32), torch.randn(32, 16), torch.randn(16, 8)
    step = router.abs().max() / 127
    report = ts.compare(
        lambda: experts[choose(x @ ((router / step).round() * step))].sum(1),
        against=lambda: experts[(x @ router).topk(2).indices].sum(1),
    )
    assert report.verdict == verdict, str(report)


def test_suppressed_line_hides_no_fault_that_it_does_not_reach():
    def program(x):
        first = F.gelu(x, approximate="tanh")
        second = x.softmax(0)
        return first, second

    def reference(x):
        return F.gelu(x), x.softmax(1)

    x, lines = torch.randn(8, 16), [f"{__file__}:{program.__code__.co_firstlineno + at}" for at in (1, 2)]
    assert "second = " in source_of(
        ts.compare(program, (x,), against=reference, ignore=lines[:1]), "different_computation"
    )
    assert_clean(ts.compare(program, (x,), against=reference, ignore=lines))


def test_reference_whose_updates_round_away_hides_no_wrong_rate():
    def training_in(dtype, rates):
        def train(x):
            torch.manual_seed(0)
            model = nn.Linear(16, 16).to(dtype)
            optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
            for optimizer.param_groups[0]["lr"] in rates:
                model(x.to(dtype)).float().square().mean().backward()
                optimizer.step()

        return train

    program, reference = training_in(torch.float32, (1e-3, 1e-2)), training_in(torch.bfloat16, (1e-3, 1e-3))
    assert "optimizer.step()" in source_of(
        ts.compare(program, (torch.randn(8, 16),), against=reference), "different_computation"
    )


@pytest.mark.parametrize(("rate", "verdict"), [(0.1, "clean"), (0.101, "incomplete")])
def test_gradients_and_updates_of_fused_weights_count_together(rate, verdict):
    torch.manual_seed(0)
    x, parts = torch.randn(8, 16), [torch.randn(16, 16, requires_grad=True) for _ in range(2)]
    fused, bias = torch.cat(parts).T.detach().contiguous().requires_grad_(), torch.randn(16, requires_grad=True)

    def step(weights, rate, halves):
        optimizer = torch.optim.SGD([{"params": weights, "lr": rate}, {"params": [bias]}], 0.1)
        (torch.mul(*halves) + bias).square().mean().backward()
        optimizer.step()

    report = ts.compare(
        lambda: step([fused], rate, (x @ fused).chunk(2, 1)),
        against=lambda: step(parts, 0.1, [F.linear(x, each) for each in parts]),
    )
    assert report.verdict == verdict, str(report)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fault", [None, "epsilon", "slope"])
def test_weights_that_were_folded_and_then_rounded_are_only_rounding(dtype, fault):
    torch.manual_seed(0)
    first, norm, last, x = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8, 1e-2).eval(),
        nn.Conv2d(8, 4, 3),
        torch.randn(2, 3, 9, 9),
    )
    norm.running_var.uniform_(0.05, 1)
    moments = norm.running_mean, norm.running_var, 1e-5 if fault == "epsilon" else norm.eps
    weights = nn.utils.fuse_conv_bn_weights(first.weight, first.bias, *moments, norm.weight, norm.bias)
    weights = [each.detach().to(dtype) for each in (*weights, last.weight, last.bias)]

    def folded(x):
        hidden = F.conv2d(x.to(dtype), *weights[:2])
        hidden = F.leaky_relu(hidden, 0.101 if fault == "slope" else 0.1)
        return F.conv2d(hidden, *weights[2:])

    report = ts.compare(folded, (x,), against=lambda x: last(F.leaky_relu(norm(first(x)), 0.1)))
    if fault == "slope":
        assert "leaky_relu" in source_of(report, "different_computation")
    else:
        assert (report.verdict == "clean") == (fault is None), str(report)


@pytest.mark.parametrize(("ends", "verdict"), [([8, 24, 32], "clean"), ([16, 24, 32], "findings")])
def test_grouped_product_of_experts_and_its_gradients(device, ends, verdict):
    torch.manual_seed(0)
    x, experts = (torch.randn(shape, device=device, requires_grad=True) for shape in ((32, 16), (3, 16, 16)))

    def grouped():
        offsets = torch.tensor(ends, dtype=torch.int32, device=device)
        torch._grouped_mm(x.bfloat16(), experts.bfloat16().mT, offsets).float().square().sum().backward()

    def one_by_one():
        torch.cat(list(map(F.linear, x.split([8, 16, 8]), experts))).square().sum().backward()

    report = ts.compare(grouped, against=one_by_one)
    assert report.verdict == verdict, str(report)
    assert verdict != "clean" or report.comparison.widened_error < 1e-9


@pytest.mark.parametrize("rate", [None, 1e-3])
@pytest.mark.parametrize(("layout", "verdict"), [("transposed", "findings"), ("fused", "incomplete")])
def test_gradient_must_be_in_the_order_of_its_weight(layout, verdict, rate):
    def step(weights, product):
        optimizer = rate and torch.optim.SGD(weights, rate)
        gate, value = product.chunk(2, 1)
        (F.silu(gate) * value).square().mean().backward()
        if optimizer:
            optimizer.step()

    torch.manual_seed(0)
    x, whole = torch.randn(8, 16), torch.randn(16, 16) / 4
    is_fused = layout == "fused"
    parts = [each.clone().requires_grad_() for each in whole.chunk(1 + is_fused)]
    weight = whole.T.contiguous().requires_grad_()
    sides = lambda: step([weight], x @ weight), lambda: step(parts, F.linear(x, torch.cat(parts)))
    assert_clean(ts.compare(sides[0], against=sides[1]))
    for each in (weight, *parts):
        each.grad = None
    with torch.no_grad():
        weight.copy_(torch.cat(parts).T)
    weight.register_hook(lambda gradient: gradient.roll(8, 1) if is_fused else gradient.T)
    report = ts.compare(sides[0], against=sides[1])
    assert report.verdict == verdict and "order" in str(report), str(report)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_buffer_that_was_cast_with_the_weights_loses_precision(dtype):
    def rotating(frequencies, weight):
        def rotate(x):
            cosines = (torch.arange(0.0, 4096, 64)[:, None] * frequencies.float()).cos()
            result = (x * cosines).to(weight.dtype) @ weight
            return result if result.abs().max().item() else None

        return rotate

    torch.manual_seed(0)
    frequencies, weight, x = 1e4 ** -(torch.arange(16) / 16), torch.randn(16, 16), torch.randn(64, 16)
    reference = rotating(frequencies, weight.to(dtype))
    assert_clean(ts.compare(rotating(frequencies, weight.bfloat16()), (x,), against=reference))
    report = ts.compare(rotating(frequencies.bfloat16(), weight.bfloat16()), (x,), against=reference)
    assert ".cos()" in source_of(report, "lost_precision") and "input of shape [16]" in str(report)
