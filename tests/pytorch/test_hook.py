"""The native hook: it gives the Python frontend's records, keeps healthy ops out of Python, and lets errors through."""

import collections
import concurrent.futures
import math
import os
import signal
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorsan as ts
from tensorsan._frontends.torch import private
from tensorsan._frontends.torch.hook import NativeHook
from tensorsan._frontends.torch.pending import Pending
from tensorsan._trace.records import Op
from tensorsan._trace.session import Session
from tracing import blamed, clean

pytestmark = pytest.mark.one_hook


@pytest.fixture(autouse=True)
def native(hook, monkeypatch):
    monkeypatch.setenv("TENSORSAN_HOOK", "native")


def accident():
    return (torch.rand(4) - 2).log()  # origin


def program():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.5))
    frozen = nn.Parameter(torch.ones(4, 4).tril(), requires_grad=False)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for divisor in 1.0, 0.0:
        x = model(torch.arange(4))
        scores = (x @ x.T + frozen.log()).softmax(-1).masked_fill(x[:, :4] > 9, -math.inf)
        wide = torch.cat([x, x.half().float().mul_(2)], 1)[:, ::2].clone()
        torch.complex(x, x).conj().mul(2).abs().max(0)
        torch.addmm(x, scores, wide, beta=0).add(x, alpha=2).bfloat16().to_sparse().neg()
        (F.cross_entropy(scores, torch.arange(4)) / divisor + wide.pow(2).sum() + x[:0].sum()).backward()
        optimizer.step()


def described(value):
    return value.format, value.basis, value.kinds, value.bad and (value.bad, tuple(value.shape))


def non_finite_ops(monkeypatch, hook):
    tape, emit = [], Session.emit

    def note(self, op):
        if isinstance(op, Op) and op.name and not all(value.finite for value in (*op.inputs, *op.outputs)):
            values = list(map(described, op.inputs)), list(map(described, op.outputs))
            facts = op.rule, op.place.line, op.place.module(), op.when, tuple(op.scalars), op.basis, op.learned
            # Under a dispatch mode, autograd adds up gradients out of place.
            tape.append((op.name.removesuffix("_"), *facts, *values))
        emit(self, op)

    with monkeypatch.context() as patch:
        patch.setenv("TENSORSAN_HOOK", hook)
        patch.setattr(Session, "emit", note)
        with ts.trace(on_fault="record") as trace:
            program()
    assert [finding.cause for finding in trace.report.findings] == ["division_by_zero"] and not trace.report.unchecked
    return tape


def test_both_give_the_same_records(device, monkeypatch):
    native, python = (non_finite_ops(monkeypatch, hook) for hook in ("native", "python"))
    assert len(python) > 50
    assert native == python


def test_a_healthy_step_leaves_no_op_to_python(device, monkeypatch):
    left = collections.Counter()

    def counting(method):
        return lambda self, plan, *args: left.update([plan and plan.name]) or method(self, plan, *args)

    for name in ("before", "emit"):
        monkeypatch.setattr(NativeHook, name, counting(getattr(NativeHook, name)))
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Dropout(), nn.GLU())
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, foreach=True)
    with clean():
        for _ in range(3):
            with torch.autocast("cuda" if device == "cuda" else "cpu", torch.bfloat16):
                F.cross_entropy(model(torch.arange(4)), torch.arange(4)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert not left


@pytest.mark.parametrize("device", ["late", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("eps", "waits"), [(1e-8, 1), (0.0, 4)])
def test_only_a_safe_step_is_not_waited_for(device, eps, waits, monkeypatch):
    monkeypatch.setattr(Pending, "settle", settle := mock.create_autospec(Pending.settle, side_effect=Pending.settle))
    monkeypatch.setattr(Pending, "settle_up_to", lambda self, queued: self._collect(wait=True))
    weight, waited = nn.Parameter(torch.ones(4)), []
    optimizer = torch.optim.AdamW([weight], eps=eps, foreach=True)
    with clean() as trace:
        for _ in range(4):
            weight.square().sum().backward()
            settle.reset_mock()
            optimizer.step()
            waited.append(mock.call(mock.ANY) in settle.call_args_list)
            optimizer.zero_grad()
    assert sum(waited) == waits
    assert [each.steps for each in trace.report.magnitudes] == [(0, 1, 2, 3)] * 2


def test_a_moment_that_the_program_has_written_stops_it_at_its_step(device):
    weight, steps = nn.Parameter(torch.ones(4)), []
    optimizer = torch.optim.AdamW([weight], foreach=True)
    with pytest.raises(ts.NumericsError, match="in the weights"), ts.trace():
        for step in range(5):
            weight.square().sum().backward()
            if step == 3:
                optimizer.state[weight]["exp_avg_sq"].fill_(-1e6)
            optimizer.step()
            steps.append(step)
    assert steps == [0, 1, 2]


def test_a_bad_gradient_stops_the_program_at_its_step(device):
    weight, steps = nn.Parameter(torch.ones(4)), []
    optimizer = torch.optim.AdamW([weight], foreach=True)
    with pytest.raises(ts.NumericsError, match="in the weights"), ts.trace():
        for factor in (1, 1, 1, 0, 1):
            (weight * factor).sqrt().sum().backward()
            optimizer.step()
            steps.append(factor)
    assert steps == [1, 1, 1]


def test_a_small_result_is_counted_before_it_is_overwritten(device):
    with blamed("domain_error"):
        x = accident()
        y = x + 1
        x.zero_()
        y.tolist()


def test_a_module_at_the_address_of_another_keeps_its_own_name():
    class Root(nn.Module):
        def forward(self, x):
            return x.sqrt()  # origin

    class Twin(Root):
        pass

    with blamed("domain_error") as trace:
        for kind, x in [(Root, torch.rand(1))] * 20 + [(Twin, torch.rand(1) - 2)]:
            kind()(x).tolist()
    assert trace.report.findings[0].origin.module == "Twin"


def test_an_error_is_raised_at_the_read_and_not_lost_in_a_finalizer(device):
    reached = []
    with pytest.raises(ts.NumericsError), ts.trace():
        accident().sum().item()
        reached.append("after")
    assert not reached


@pytest.mark.parametrize("device", ["late", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("inference", [False, True])
def test_an_op_that_would_assert_does_not_run(device, inference, monkeypatch):
    monkeypatch.setattr(private, "call_backend", backend := mock.Mock(wraps=private.call_backend))
    with pytest.raises(ts.NumericsError, match="multinomial"), ts.trace(), torch.inference_mode(inference):
        assert torch.multinomial(torch.arange(2.0), 1) == 1
        assert backend.call_count == 1
        torch.multinomial(accident().softmax(0), 1)
    assert backend.call_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("copy", [torch.Tensor.cpu, lambda x: torch.empty(4).copy_(x, non_blocking=True)])
def test_a_copy_to_the_host_keeps_its_origin(copy):
    with blamed("domain_error"):
        with torch.device("cuda"):
            x = accident()
        (copy(x) * 2).tolist()


def test_an_error_skips_no_exit():
    def read():
        with torch.no_grad():
            return accident().sum().item()

    reached = []
    with pytest.raises(ts.NumericsError), ts.trace():
        reached.append(read())
    assert torch.is_grad_enabled() and not reached


def test_a_trace_function_of_the_programs_stays():
    def own(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(own)
    try:
        with pytest.raises(ts.NumericsError), ts.trace():
            with pytest.raises(RuntimeError, match="size"):
                torch.ones(2) + torch.ones(3)
            assert sys.gettrace() is own
            with pytest.raises(ts.NumericsError):
                accident().sum().item()
            assert sys.gettrace() is own
            (torch.rand(1) / 0).item()
        assert sys.gettrace() is own
    finally:
        sys.settrace(before)


def test_an_interrupt_inside_the_hook_reaches_the_program(monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(NativeHook, "before", interrupted)
    with pytest.raises(KeyboardInterrupt), ts.trace():
        accident()


def test_an_error_from_a_signals_handler_reaches_the_program():
    def time_out(*args):
        raise TimeoutError

    square, before = torch.rand(1000, 1000), signal.signal(signal.SIGVTALRM, time_out)
    try:
        with clean(), pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.004)
            for _ in range(100):
                square @ square
    finally:
        signal.signal(signal.SIGVTALRM, before)


def test_an_interrupt_does_not_skip_the_end_of_a_with_block(monkeypatch):
    def interrupted(*args):
        monkeypatch.undo()
        raise KeyboardInterrupt

    def fill(x):
        with torch.no_grad():
            return x.fill_(float("nan"))

    with torch.enable_grad():
        with pytest.raises(KeyboardInterrupt), ts.trace():
            x = torch.ones(2)
            monkeypatch.setattr(NativeHook, "before", interrupted)
            fill(x)
        assert torch.is_grad_enabled()


def test_threads_share_a_trace(device):
    def work(seed):
        with torch.device("cuda" if device == "cuda" else "cpu"):
            layer = nn.Linear(4, 4)
            for _ in range(30):
                layer(torch.rand(3, 4)).tanh().sum().backward()
            return (accident() if seed == 5 else layer.weight.grad).tolist()

    with blamed("domain_error"), concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.filterwarnings("ignore:Warning. Profiler clears")
@pytest.mark.parametrize("profiler_first", [True, False])
def test_beside_the_profiler(profiler_first):
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)
    if profiler_first:
        profiler.start()
    with blamed("domain_error"):
        if not profiler_first:
            profiler.start()
        x = accident()
        if profiler_first:
            profiler.stop()
        (x + 1).tolist()
    if not profiler_first:
        profiler.stop()
    assert "aten::log" in {event.name for event in profiler.events()}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_goes_on_with_what_its_parent_knew():
    with ts.trace(on_fault="record") as trace:
        x = accident()
        if (child := os.fork()) == 0:
            (x * 2).tolist()
            os._exit(0 if [each.origin.op for each in trace.report.findings] == ["aten.log"] else 1)
        assert os.waitpid(child, 0)[1] == 0
        del x


def test_a_layer_gives_the_same_bits_under_inference_mode():
    layer, x = nn.Linear(32, 32), torch.randn(2, 32, 4).transpose(1, 2)
    with torch.inference_mode():
        plain = layer(x)
        with clean():
            assert torch.equal(layer(x), plain)
