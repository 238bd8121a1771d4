"""A PyTorch callable against "itself", "eager" and "cpu"."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorsan as ts
from compare.calls import Attention, assert_clean, source_of, training


def test_op_that_does_not_repeat_is_named(device):
    calls = iter(range(100))

    library = torch.library.Library(f"compare_tests_{device}", "DEF")
    library.define("racy(Tensor x) -> Tensor")
    library.impl("racy", lambda x: x + 1e-6 * next(calls), device.upper())
    racy = getattr(torch.ops, f"compare_tests_{device}").racy

    def program(x):
        y = racy(x.tanh())
        return y.exp()

    report = ts.compare(program, (torch.randn(64, device=device),), against="itself")
    assert "racy(" in source_of(report, "nondeterminism")
    assert ts.compare(torch.tanh, (torch.randn(64, device=device),), against="itself").comparison.identical


@pytest.mark.gpu
def test_atomic_sums_do_not_repeat():
    def program(values, index):
        totals = torch.zeros(16, device="cuda").index_add(0, index, values.tanh())
        return totals * 2

    arguments = torch.randn(1 << 20, device="cuda"), torch.randint(16, (1 << 20,), device="cuda")
    assert "index_add" in source_of(ts.compare(program, arguments, against="itself"), "nondeterminism")


@pytest.mark.gpu
def test_gpu_parts_from_the_cpu_only_where_it_computes_otherwise():
    torch.manual_seed(0)
    model, x = nn.Sequential(Attention(True), nn.LayerNorm(64)).cuda(), torch.randn(2, 32, 64, device="cuda")
    assert_clean(ts.compare(model, (x,), against="cpu"))
    assert_clean(ts.compare(training(model, autocast=torch.bfloat16), (x,), against="cpu"))

    @torch.library.custom_op("compare_tests::ported", mutates_args=(), device_types="cpu")
    def ported(x: torch.Tensor) -> torch.Tensor:
        return F.gelu(x)

    ported.register_kernel("cuda")(lambda x: F.silu(x))

    def program(x):
        y = ported(model(x))
        return y.tanh()

    with torch.no_grad():
        assert "ported(" in source_of(ts.compare(program, (x,), against="cpu"), "different_computation")


@pytest.mark.parametrize(
    ("where", "mode"),
    [
        ("cpu", "default"),
        *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ("default", "reduce-overhead")),
    ],
)
def test_compiled_kernel_is_named(where, mode):
    @torch.library.custom_op(f"compare_tests::lies_{where}_{len(mode)}", mutates_args=())
    def lies(x: torch.Tensor) -> torch.Tensor:
        return table

    lies.register_fake(torch.empty_like)

    def faulty(x):
        y = lies(x) + x
        return y @ x.T

    # Inductor takes the op's result for its own, and overwrites it.
    x, table = torch.randn(2, 8, 64, device=where).unbind()
    x, table, compiled = x.clone(), table.clone(), torch.compile(faulty, mode=mode)
    model = torch.compile(nn.Sequential(nn.LayerNorm(64), nn.GELU()).to(where), mode=mode)
    with torch.no_grad():
        assert_clean(ts.compare(lambda x: model(x).clone(), (x,), against="eager"))
        report = ts.compare(lambda x: [compiled(x).clone() for _ in range(3)], (x,), against="eager")
    assert "lies(x)" in source_of(report, "compiler_mismatch")
