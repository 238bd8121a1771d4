"""Ops whose results are easy to misjudge, or to blame on the wrong line."""

import copy

import pytest
import torch
from torch import nn

import tensorsan as ts
from compare.calls import assert_clean, source_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("factorize", "dtype"),
    [(torch.linalg.eig, torch.float32), (torch.linalg.eigvals, torch.float32), (torch.linalg.svd, torch.complex64)],
)
def test_order_and_phase_of_a_factorization_are_no_difference(factorize, dtype):
    assert_clean(ts.compare(factorize, (torch.randn(8, 40, 40, dtype=dtype),), against="float64"))


def test_wrong_token_is_traced_to_its_scores():
    table = torch.rand(6, 6)

    def generate(penalty):
        tokens = torch.tensor([0])
        for _ in range(16):
            scores = table[tokens[-1]].exp()
            seen = scores[tokens] / penalty
            tokens = torch.cat([tokens, scores.scatter(0, tokens, seen).argmax(0, keepdim=True)])
        return tokens

    report = ts.compare(lambda: generate(3.0), against=lambda: generate(1.01))
    assert "penalty" in source_of(report, "different_computation")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("narrowed", "module"), [(None, None), ("0", "0"), ("3", "3")])
def test_bad_calibration_is_blamed_on_its_module(narrowed, module):
    from torch.ao import quantization

    layers = quantization.QuantStub(), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16), quantization.DeQuantStub()
    reference, x = nn.Sequential(*layers).eval(), torch.randn(8, 16)
    model = copy.deepcopy(reference)
    model.qconfig = quantization.default_qconfig
    quantization.prepare(model, inplace=True)(x)
    if narrowed:
        model[int(narrowed)].activation_post_process.min_val *= 0.2
    report = ts.compare(quantization.convert(model), (x,), against=reference)
    assert report.verdict == ("findings" if module else "clean"), str(report)
    assert [(each.cause, each.origin.module) for each in report.findings] == [("lost_precision", module)] * bool(module)


@pytest.fixture
def fused_attention():
    """A GPU's kernel, for the CPU. It rounds its scores to their format, which is ruinous for large ones."""

    def weights(query, key, dropout):
        kept = torch.rand(query.shape[-2], key.shape[-2], generator=torch.Generator().manual_seed(0)) >= dropout
        return (query @ key.mT / 4).float().softmax(-1), kept / (1 - dropout)

    def forward(query, key, value, bias, log_sum_exp, dropout=0.0, causal=False, *, scale=None):
        shares, kept = weights(query, key, dropout)
        return (shares * kept @ value.float()).to(query.dtype), torch.zeros(1, 2, 32), *torch.zeros(2).long()

    def backward(outer, query, key, value, bias, out, log_sum_exp, seed, offset, dropout, *_, scale=None):
        shares, kept = weights(query, key, dropout)
        outer = outer.float()
        by_score = shares * (outer @ value.float().mT * kept - (outer * out).sum(-1, keepdim=True)) / 4
        found = by_score @ key.float(), by_score.mT @ query.float(), (shares * kept).mT @ outer
        return *(each.to(query.dtype) for each in found), None

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
        yield lambda *operands: torch.ops.aten._scaled_dot_product_efficient_attention(*operands, None, True, 0.1)[0]


def test_rounding_of_attention_with_dropout_is_measured(fused_attention):
    def train(*operands):
        mixed = fused_attention(*operands)
        return mixed, torch.autograd.grad(mixed.float().square().sum(), operands)

    query, key, value = (torch.randn(1, 2, 32, 16).bfloat16().requires_grad_() for _ in range(3))
    report = ts.compare(train, (query, key, value), against="float32")
    assert_clean(report)
    assert 1e-3 < report.comparison.compared[0].error < 0.02
    report = ts.compare(fused_attention, (query.detach(), key.detach() + 100, value.detach()), against="float32")
    assert "efficient_attention" in source_of(report, "lost_precision")


def test_a_step_that_only_the_reference_takes_is_named():
    torch.manual_seed(0)
    x = torch.randn(4, 8, 16)
    report = ts.compare(lambda x: x.exp().mT, (x,), against=lambda x: (x.exp() + x.sin()).permute(0, 2, 1))
    (finding,) = report.findings
    assert "the reference computes one more step, its addition" in finding.explanation and finding.uncertain
