"""`ts.trace` and `ts.locate`: their arguments, their errors, and what they leave behind."""

import collections
import gc
import threading
import traceback
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tensorsan as ts
from tracing import blamed, clean


def nan():
    return (torch.rand(2) - 2).log()  # origin


def test_a_finding_raises_at_its_symptom(device):
    reached = []
    with pytest.raises(ts.NumericsError, match="domain_error") as raised, ts.trace() as trace:
        x = nan()
        reached.append("born")
        x.tolist()
        reached.append("read")
    assert reached == ["born"]
    assert raised.value.report.findings == trace.report.findings


def test_a_finding_that_shows_only_at_the_end_raises_there(device):
    with pytest.raises(ts.NumericsError), ts.trace():
        nan().long()


def test_each_origin_is_reported_once_in_the_order_of_the_symptoms(device):
    with ts.trace(on_fault="record") as trace:
        for _ in range(3):
            first, second = nan(), torch.rand(2) / 0
            second.tolist()
            first.tolist()
    assert [finding.cause for finding in trace.report.findings] == ["division_by_zero", "domain_error"]


def test_a_block_without_ops_is_not_called_clean():
    with ts.trace() as trace:
        pass
    assert trace.report.verdict == "incomplete"


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ts.trace(on_fault="skip"), ValueError, "'skip'"),
        (lambda: ts.trace(ignore=["train.py:x"]), ValueError, "train.py:x"),
        (lambda: ts.trace(ignore=[3]), TypeError, "3"),
        (lambda: ts.locate(3), TypeError, "int"),
        (lambda: ts.locate(abs, torch.ones(1)), TypeError, r"\(x,\)"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_trace_is_entered_once():
    with ts.trace() as trace:
        pass
    with pytest.raises(ts.TensorsanError, match="again"), trace:
        pass


def test_an_ops_error_keeps_its_traceback():
    def frames(function):
        with pytest.raises(RuntimeError) as raised:
            function()
        # An earlier test's guard leaves its hook around the backward pass.
        return [frame.name for frame in traceback.extract_tb(raised.tb) if "_guard" not in frame.filename]

    calls = (lambda: torch.ones(2) @ torch.ones(3)), (lambda: torch.ones(1).backward())
    plain = [frames(call) for call in calls]
    with clean():
        traced = [frames(call) for call in calls]
    assert traced == plain


def test_everything_is_put_back():
    def state():
        return dict(vars(torch.Tensor)), threading.Thread.start, torch._C._len_torch_dispatch_stack(), torch.jit.trace

    before = state()
    with pytest.raises(ts.NumericsError), ts.trace():
        nan().tolist()
    assert state() == before
    nan().tolist()


def test_a_later_trace_does_not_trust_an_earlier_ones_records():
    with clean():
        x = torch.rand(3)
    x[0] = float("nan")
    with blamed("bad_input"):
        (x + 1).tolist()  # origin


def test_traces_nest():
    with blamed("division_by_zero"):
        with blamed("domain_error"):
            nan().tolist()
        (torch.rand(2) / 0).tolist()  # origin


def test_threads(device):
    with blamed("domain_error"), ThreadPoolExecutor(2) as pool:
        x = pool.submit(nan).result()
        pool.submit(x.tolist).result()


def test_a_pool_that_is_older_than_the_trace():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with blamed("domain_error"):
            pool.submit(lambda: nan().tolist()).result()
        assert pool.submit(torch._C._len_torch_dispatch_stack).result() == 0


def test_a_finding_in_a_thread_that_dies_of_it_is_raised_at_the_end(monkeypatch):
    monkeypatch.setattr(threading, "excepthook", lambda args: None)
    with pytest.raises(ts.NumericsError), ts.trace():
        thread = threading.Thread(target=lambda: nan().tolist())
        thread.start()
        thread.join()


def test_forward_in_one_thread_and_backward_in_another():
    x = torch.zeros(2, requires_grad=True)
    with blamed("singular_derivative"), ThreadPoolExecutor(1) as pool:
        y = pool.submit(lambda: x.sqrt()).result()  # origin
        (y + x.cos()).sum().backward()
        x.grad.tolist()


def test_locate_judges_the_result(device):
    report = ts.locate(lambda x, *, shift: {"y": [(x - shift).log()]}, (torch.rand(2),), {"shift": 2})
    assert report.findings[0].evidence.startswith("log(-1.")
    assert ts.locate(lambda x: x.masked_fill(x > 0, -torch.inf), [torch.rand(2)]).verdict == "clean"


@pytest.mark.parametrize("wrap", [lambda y: types.SimpleNamespace(y=y), lambda y: collections.deque([y])])
def test_locate_looks_into_any_result(wrap):
    assert ts.locate(lambda: wrap(nan())).findings


def test_locate_and_a_call_that_raises():
    def checked():
        assert not nan().isnan().any()

    report = ts.locate(checked)
    assert report.findings[0].cause == "domain_error"
    assert "AssertionError" in report.unchecked[0].why
    with pytest.raises(ZeroDivisionError):
        ts.locate(lambda: 1 / 0)


def test_the_tape_holds_no_tensor_alive(device):
    gc.disable()
    try:
        with clean() as trace:
            module = nn.Linear(2, 2)
            x = module(nan())
            references = [weakref.ref(x), weakref.ref(x.untyped_storage()), weakref.ref(module)]
            del x, module
            # On a GPU the hook holds the storage of a small result until its census is launched.
            assert not trace.report.findings
            assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("training", [True, False])
def test_memory_is_flat(training):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    with clean():
        best, log = torch.full((4,), -torch.inf), torch.full((5000,), torch.nan)
        sizes = []
        for step in range(900):
            with torch.set_grad_enabled(training):
                scores = nn.Softmax(0)(model(torch.rand(4)).masked_fill(torch.arange(4) == 0, -torch.inf))
            best = best + scores.detach()
            log[step] = (scores.detach()[0] / 0).log() if step % 2 else 1.0
            if training:
                scores.square().sum().backward()
                optimizer.step()
            if step == 200:
                tracemalloc.start()
            if step in (500, 899):
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        del log
    assert sizes[1] - sizes[0] < 100_000


def test_the_report_has_each_layers_magnitudes_by_step(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    seen = {"gradient": [], "weight": []}
    with ts.trace() as trace:
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            seen["weight"].append(model[2].weight.abs().max().item())
            seen["gradient"].append(model[2].weight.grad.abs().max().item())
    assert {table.what for table in trace.report.magnitudes} == set(seen)
    for table in trace.report.magnitudes:
        assert (table.layers, table.steps) == (("0.weight", "0.bias", "2.weight"), (0, 1, 2))
        assert table.values[2] == pytest.approx(seen[table.what], rel=0.01)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_a_nan_in_a_norms_saved_statistics_is_no_second_origin(device, norm):
    model = nn.Sequential(nn.Linear(4, 8), norm(8), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(8, 4)
    batch[1, 2] = torch.nan
    with ts.trace(on_fault="record") as trace:
        model(batch).square().mean().backward()
        optimizer.step()
    assert [finding.cause for finding in trace.report.findings] == ["bad_input"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("function", [lambda x: x * 3.0 + 1, lambda x: (x * 2).exp() / 2 - 2])
def test_torchscript_optimizes_a_function_with_python_numbers(function):
    x = torch.ones(2)
    with clean():
        traced = torch.jit.trace(function, x, check_trace=False)
        assert [traced(x).tolist() for _ in range(3)] == [function(x).tolist()] * 3


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_function_with_python_numbers_runs_with_gradients():
    x = torch.ones(2, requires_grad=True)
    with clean():
        traced = torch.jit.trace(lambda x: (x * 3.0 + 1) / 2, x.detach())
        for _ in range(4):
            traced(x).sum().backward()
    assert x.grad.tolist() == [6, 6]


def test_one_lazy_layer_loads_the_state_of_another():
    source, target = torch.nn.LazyLinear(4), torch.nn.LazyLinear(4)
    with clean():
        target.load_state_dict(source.state_dict())
    assert target.has_uninitialized_params()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_is_made_of_a_list():
    with blamed("domain_error"):
        bad = (-torch.ones(1, 3)).sqrt()  # origin
        torch.nested.as_nested_tensor([torch.ones(2, 3), bad]).to_padded_tensor(0).tolist()
