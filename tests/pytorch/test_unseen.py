"""Code that the tracer cannot enter: what it leaves alone, and what it still finds."""

import ctypes
import math

import pytest
import torch
from torch import nn

import tensorsan as ts
from tensorsan._trace.options import TraceOptions
from tensorsan._tracers.torch import Tracer
from tracing import blamed, clean


def write_nan(tensor):
    ctypes.c_float.from_address(tensor.data_ptr()).value = math.nan


@torch.library.custom_op("tensorsan_tests::root", mutates_args=())
def root(x: torch.Tensor) -> torch.Tensor:
    return x.sqrt()


@torch.library.custom_op("tensorsan_tests::on_meta", mutates_args=())
def on_meta(x: torch.Tensor) -> torch.Tensor:
    with torch.device("meta"):
        return torch.tensor(torch.ones(1).is_meta, device="cpu")


def test_the_bodies_of_opaque_ops_keep_their_own_modes():
    from torch.nn.attention.flex_attention import flex_attention

    q, bias = torch.rand(1, 2, 8, 8), torch.rand(8, 8)
    with ts.trace() as trace:
        assert on_meta(q)
        traced = flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[i, j])
    assert torch.equal(traced, flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[i, j]))
    assert trace.report.verdict == "clean"


class Logged(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return super().__torch_dispatch__(func, types, args, kwargs)


class Redispatched(Logged):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", [Logged, Redispatched])
@pytest.mark.parametrize("compute", [lambda x: x.log(), lambda x: torch.cat([x, x]), lambda x: x.log_()])
def test_a_subclass_that_hides_its_ops_is_listed(kind, compute):
    x = torch.Tensor._make_subclass(kind, -torch.ones(4))
    with ts.trace(on_fault="record") as trace:
        torch.rand(2).exp()
        compute(x)
    assert trace.report.verdict == "incomplete"
    assert [each.what for each in trace.report.unchecked] == [f"ops on tensors of type {kind.__name__}"]


def test_wrappers_and_fake_tensors_hide_nothing():
    from torch.testing._internal.two_tensor import TwoTensor

    pair, rows = TwoTensor(torch.rand(4), torch.rand(4)), [torch.rand(2, 3), torch.rand(1, 3)]
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    with clean():
        pair[1:].exp(), fake.exp(), torch.nested.nested_tensor(rows, layout=torch.jagged).exp()


def test_a_custom_op_is_named():
    with blamed("unseen_kernel") as trace:
        root(-torch.rand(2)).tolist()  # origin
    assert trace.report.findings[0].origin.op == "tensorsan_tests.root"


@pytest.mark.parametrize(("allocate", "cause"), [(torch.empty, "unwritten_memory"), (torch.zeros, "unseen_kernel")])
def test_a_buffer_that_an_extension_fills_is_blamed_on_its_allocation(allocate, cause):
    with blamed(cause):
        buffer = allocate(1)  # origin
        write_nan(buffer)
        (buffer + 1).tolist()


@pytest.mark.parametrize("use", [lambda x: (x + 1).tolist(), lambda x: x.tolist(), torch.Tensor.long, torch.argmax])
def test_a_write_over_a_counted_tensor_is_uncertain(use):
    with ts.trace(on_fault="record") as trace:
        x = torch.rand(2)
        write_nan(x)
        use(x)
    (finding,) = trace.report.findings
    assert finding.cause == "unseen_kernel"
    assert finding.uncertain


def test_an_optimizer_that_steps_in_an_extension():
    class Hidden(torch.optim.SGD):
        def step(self):
            write_nan(self.param_groups[0]["params"][0])

    model = nn.Linear(2, 2)
    optimizer = Hidden(model.parameters())
    with blamed("unseen_kernel", phase="optimizer", symptom="weight"):
        model(torch.rand(2)).sum().backward()
        optimizer.step()  # origin


def test_sparse_and_nested_tensors_are_counted():
    with blamed("domain_error"):
        sparse = (-torch.eye(2)).to_sparse().sqrt()  # origin
        sparse.to_dense().tolist()
    with blamed("domain_error"):
        nested = torch.nested.nested_tensor([-torch.rand(2), torch.rand(3)], layout=torch.jagged).sqrt()  # origin
        nested.values().tolist()


def test_an_origin_survives_the_making_of_a_sparse_gradient():
    table = nn.Embedding(5, 3, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    with blamed("singular_derivative", symptom="weight"):
        (table(torch.tensor([1, 2])) * 0).sqrt().sum().backward()  # origin
        optimizer.step()


def test_from_step_runs_unwatched_until_then():
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight])
    tracer = Tracer(TraceOptions(from_step=2))
    tracer.start()
    modes = []
    for _ in range(4):
        modes.append(tracer.frontend.recorder.interceptor.is_active)
        (-torch.rand(1)).log().item()
        optimizer.step()
    assert tracer.stop().findings[0].origin.step == 2
    assert modes == [0, 0, 1, 1]


def test_a_fault_in_the_tracer_spares_the_program_and_is_owned_up_to(monkeypatch):
    monkeypatch.setattr("tensorsan._census.cpu.count", None)
    with ts.trace() as trace:
        assert (torch.ones(2) + 1).tolist() == [2, 2]
    assert trace.report.verdict == "incomplete"


def test_a_mode_of_the_programs_own_may_be_open_first():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as flops, clean():
        (torch.rand(2, 2) @ torch.rand(2, 2)).tolist()
    assert flops.get_total_flops() == 16
