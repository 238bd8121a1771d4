"""Differences that are small, or lie outside the tensors that both runs give, are never only rounding."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorsan as ts
from compare.calls import assert_clean, refusal, source_of, training
from tensorsan._analyses.compare.printed import Apart, mismatches


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(8, 16)


def total(x, dtype=torch.float32):
    return x.to(dtype).exp().sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("read", [torch.Tensor.item, lambda value: value.float().view(1).numpy()[0]])
def test_arithmetic_in_python_is_compared(x, dtype, read):
    def mean(dtype, count):
        return lambda x: read(total(x, dtype)) / count

    def show(dtype, count):
        return lambda x: print(x.to(dtype).sin(), f"mean {mean(dtype, count)(x):.5f} in {dtype}")

    assert_clean(ts.compare(mean(dtype, 128), (x,), against=mean(torch.float32, 128)))
    assert_clean(ts.compare(show(dtype, 128), (x,), against=show(torch.float32, 128)))
    assert ts.compare(mean(dtype, 127.9), (x,), against=mean(torch.float32, 128)).verdict == "findings"
    assert "prints `" in refusal(ts.compare(show(dtype, 127.9), (x,), against=show(torch.float32, 128)))


def test_number_in_other_words_is_compared(x):
    report = ts.compare(
        lambda x: print("ppl", 2 ** x.std().item()), (x,), against=lambda x: print("perplexity:", math.exp(x.std()))
    )
    assert "`ppl 2." in refusal(report)


def test_clocks_and_sizes_are_no_results(x):
    clock = itertools.count(step=7)

    def show(size):
        return lambda x: print(f"[{next(clock)}] {total(x):.3f}, {size} MB at {size * 9.5} tokens/s")

    assert_clean(ts.compare(show(1), (x,), against=show(4)))


def test_value_that_only_one_run_reads_is_unchecked(x):
    def with_spread(x):
        x.std().item()
        return x.sin()

    def with_count(x):
        print((x > 0).sum().item())
        return x.sin()

    assert "only the program gives it" in refusal(ts.compare(with_spread, (x,), against=torch.sin))
    assert "only the reference gives it" in refusal(ts.compare(torch.sin, (x,), against=with_spread))
    assert "only the program gives it" in refusal(ts.compare(with_count, (x,), against=torch.sin))


def test_value_that_is_read_only_to_compute_with_is_no_output(x):
    def rescaled(x):
        scale = x.exp().mean().item() / 127
        return (x / scale * scale).sin()

    assert_clean(ts.compare(rescaled, (x,), against=torch.sin))


@pytest.mark.parametrize(
    ("dtype", "epsilon"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-6), (torch.float64, 0.99e-5)]
)
def test_slight_difference_is_found(x, dtype, epsilon):
    def program(x):
        return F.layer_norm(x, (16,), eps=epsilon)

    report = ts.compare(lambda x: program(x.to(dtype)), (x,), against=lambda x: F.layer_norm(x.double(), (16,)))
    assert "eps=epsilon" in source_of(report, "different_computation")


def test_numbers_in_a_log_are_compared_but_not_its_times_and_line_numbers():
    def logged(ours, theirs):
        return [(a.text, b.text) for a, b in mismatches(ours, theirs, Apart(0, 0), is_ordered=True, is_log=True)]

    assert logged("12:01:07.120 a.py:9 perplexity 7.312", "12:01:09.455 a.py:31 perplexity 7.312") == []
    assert logged("12:01:07,120 perplexity 4.021", "12:01:09,455 perplexity 7.312") == [("4.021", "7.312")]


def test_convolution_with_another_padding_is_named():
    torch.manual_seed(0)
    image, kernel = torch.randn(2, 4, 10, 10), torch.randn(8, 4, 3, 3)

    def program():
        features = F.conv2d(image, kernel, stride=2, padding=2, dilation=2)
        return F.mish(features).mean((2, 3))

    report = ts.compare(program, against=lambda: F.mish(F.conv2d(image, kernel, stride=2, padding=1)).mean((2, 3)))
    assert "dilation=2" in source_of(report, "different_computation")


def test_float64_rounds_too(x):
    assert_clean(ts.compare(lambda x: x.exp() / x.exp().sum(0), (x.double(),), against=lambda x: x.softmax(0)))


@pytest.mark.parametrize(
    ("use", "fills", "whole_row", "verdict"),
    [
        (lambda x, mask, fill: x + mask * fill, (-1e9, -1e4), False, "clean"),
        (lambda x, mask, fill: x + mask * fill, (-1e9, -1e4), True, "findings"),
        (lambda x, mask, fill: x.masked_fill(mask, fill), (-1e9, -1e4), True, "clean"),
        (lambda x, mask, fill: x.masked_fill(mask, fill), (-1e9, -math.inf), True, "findings"),
        (lambda x, mask, fill: x.masked_fill(mask, fill).softmax(-1), (-1e9, -1e4), True, "clean"),
        (lambda x, mask, fill: x.masked_fill(mask, fill).amax(-1), (-1e9, -1e4), True, "incomplete"),
        (lambda x, mask, fill: (x + mask * fill).softmax(-1), (-1e2, -1e9), True, "incomplete"),
    ],
)
def test_other_fill_counts_where_it_changes_a_result(x, use, fills, whole_row, verdict):
    mask = (torch.arange(16) >= 12) | (torch.arange(8)[:, None] < 2 * whole_row)
    report = ts.compare(lambda: use(x, mask, fills[0]), against=lambda: use(x, mask, fills[1]))
    assert report.verdict == verdict, str(report)


@pytest.mark.parametrize("against", ["float32", "a reference"])
def test_small_weight_whose_updates_round_away_is_named(against):
    def train_in(dtype):
        def train(x):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.Linear(128, 128)).to(dtype)
            training(model, make=lambda weights: torch.optim.Adam(weights, lr=1.5e-3))(x)

        return train

    reference = against if against == "float32" else train_in(torch.float32)
    torch.manual_seed(0)
    report = ts.compare(train_in(torch.bfloat16), (torch.randn(32, 128),), against=reference)
    assert "optimizer.step()" in source_of(report, "lost_precision")
    assert report.findings[0].origin.tensor == "1.weight"
