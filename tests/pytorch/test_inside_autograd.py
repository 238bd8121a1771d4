"""Ops that run where an observer of ops may miss them: inside autograd's wrapper of another, or in a JIT's thread."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import tensorsan as ts
from tracing import blamed, clean

pytestmark = pytest.mark.usefixtures("device")


def signed():
    return nn.Parameter(torch.arange(2) * 5.0 - 1)


def trained(weight, loss):
    loss.backward()
    torch.optim.SGD([weight], 0.1).step()


def test_a_hook_that_packs_saved_tensors():
    def pack(tensor):
        scale = tensor.abs().max() / 127
        return (tensor / scale).to(torch.int8), scale + 1  # origin

    with blamed("division_by_zero"):
        weight, x = signed(), torch.rand(2) * 0
        with saved_tensors_hooks(pack, lambda packed: packed[0] * packed[1]):
            loss = (x * weight).sum()
        trained(weight, loss)


@pytest.mark.parametrize("hooks", [save_on_cpu, lambda: saved_tensors_hooks(torch.Tensor.double, torch.Tensor.float)])
def test_a_result_that_a_hook_takes_keeps_its_origin(hooks):
    with blamed("domain_error"):
        weight = signed()
        with hooks():
            roots = weight.sqrt()  # origin
        trained(weight, roots[1])


@pytest.mark.parametrize("last", [torch.sqrt, lambda x: x.sqrt().max(0, keepdim=True)[0].repeat(2)])  # origin
def test_the_op_at_which_a_checkpoint_stops_its_recomputation(last):
    with ts.trace(on_fault="record") as trace:
        weight = signed()
        result = checkpoint(lambda x: last(x * 2), weight, use_reentrant=False)
        trained(weight, torch.where(weight > 0, result, 0).nansum())
    assert [(each.origin.op, each.uncertain) for each in trace.report.findings] == [("aten.sqrt", None)]


@pytest.mark.parametrize("last", [nn.LayerNorm(4), lambda x: nn.functional.scaled_dot_product_attention(x, x, x)])
def test_a_healthy_checkpoint(last):
    with clean() as trace:
        x = torch.rand(1, 1, 4, 4, requires_grad=True)
        last = last.to(x.device) if isinstance(last, nn.Module) else last
        trained(x, checkpoint(lambda x: last(x * 2), x, use_reentrant=False).square().sum())
    assert not trace.report.ignored


def test_the_copy_that_autograd_keeps_of_what_an_op_overwrites():
    with blamed("domain_error"):
        weight = nn.Parameter(torch.ones(2))
        logs = signed().detach().log()  # origin
        trained(weight, logs.mul_(weight)[1])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("root", [torch.sqrt, torch.Tensor.sqrt_])
def test_a_tangent(root):
    with blamed("division_by_zero"), forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.rand(2) * 0, torch.rand(2) + 1)
        dual = root(dual)  # origin
        forward_ad.unpack_dual(dual * 2).tangent.tolist()


@torch.library.custom_op("tests::root_of_size", mutates_args=())
def root_of_size(x: torch.Tensor) -> torch.Tensor:
    return x.abs().sqrt()


def keep_slope(ctx, inputs, output):
    ctx.save_for_backward(0.5 / output)  # origin


root_of_size.register_autograd(lambda ctx, gradient: gradient * ctx.saved_tensors[0], setup_context=keep_slope)


def test_the_context_of_a_custom_op():
    with blamed("division_by_zero"):
        weight = nn.Parameter(torch.rand(2) * 0)
        trained(weight, root_of_size(weight).sum())


FORKS = """
def pick(x):
    return (x / x).argmax()
def forked(x):
    return torch.jit.wait(torch.jit.fork(pick, x))
"""


def test_a_thread_of_torchscripts():
    forked = torch.jit.CompilationUnit(FORKS).forked
    with ts.trace(on_fault="record") as trace:
        forked(torch.arange(2.0)).item()
    assert [each.origin.op for each in trace.report.findings] == ["aten.div"]


def test_a_result_whose_storage_is_freed():
    with blamed("domain_error"):
        logs = signed().detach().log()  # origin
        copy = logs.clone()
        logs.untyped_storage().resize_(0)
        copy.argmax().item()


def test_a_custom_op_that_is_defined_anew():
    with blamed("unseen_kernel"):
        for schema, kernel in ("(Tensor x) -> Tensor", torch.clone), ("(Tensor(a!) x) -> ()", take_log):
            with torch.library._scoped_library("tests_anew", "FRAGMENT") as library:
                library.define(f"op{schema}")
                library.impl("op", kernel, "CompositeExplicitAutograd")
                torch.ops.tests_anew.op(x := signed().detach())  # origin
                x.argmax().item()


def take_log(x):
    x.log_()


def test_an_inner_trace_heals_what_the_outer_knew_as_bad():
    with clean():
        logs = signed().detach().log()
        with clean():
            logs.fill_(0.5)
        torch.bernoulli(logs).tolist()
