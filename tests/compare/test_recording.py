"""What a recording sees, and that it leaves nothing behind."""

import io
import threading

import numpy as np
import pytest
import torch
from torch import nn

import tensorsan as ts
from compare.calls import Attention, assert_clean, mlp, source_of, training
from tensorsan._trace.options import TraceOptions
from tensorsan._trace.results import Recording
from tensorsan._tracers.results import RunRecorder
from tensorsan._tracers.torch import Tracer


def test_only_the_last_run_leaves_a_trace(device, capsys):
    def set_up():
        torch.manual_seed(1)
        model = nn.Sequential(mlp(device), nn.BatchNorm1d(16), nn.Dropout(0.5)).to(device)
        return model, training(model, autocast=torch.bfloat16), torch.randn(8, 16, device=device)

    model, train, x = set_up()
    train(x)
    expected = model.state_dict(), torch.rand(3, device=device)
    for against in ("float32", "itself"):
        model, train, x = set_up()
        assert_clean(ts.compare(lambda x, train=train: (train(x), print("once")), (x,), against=against))
        torch.testing.assert_close((model.state_dict(), torch.rand(3, device=device)), expected, rtol=0, atol=0)
        assert capsys.readouterr().out == "once\n"


def test_threads_are_recorded(device):
    def in_thread(x):
        results = []
        thread = threading.Thread(target=lambda: results.append((x + 300) - 300))
        thread.start()
        thread.join()
        return results[0] * 2

    report = ts.compare(in_thread, (torch.randn(64, device=device).bfloat16(),), against="float32")
    assert "x + 300" in source_of(report, "lost_precision")


def test_earlier_gradients_and_generators_are_put_back():
    weight, generator = nn.Parameter(torch.ones(16)), torch.Generator().manual_seed(1)
    weight.grad, optimizer = torch.ones(16), torch.optim.SGD([weight], lr=0.25)

    def step():
        optimizer.step()
        optimizer.zero_grad()
        return torch.randn(8, generator=generator) * 2

    assert ts.compare(step, against="itself").comparison.identical
    assert weight.tolist() == [0.75] * 16
    torch.randn(8, generator=(expected := torch.Generator().manual_seed(1)))
    assert torch.equal(generator.get_state(), expected.get_state())


def test_hook_and_mode_record_the_same(device, monkeypatch):
    model, x, tapes = (
        nn.Sequential(Attention(True), nn.LayerNorm(64)).to(device),
        torch.randn(2, 8, 64, device=device),
        [],
    )
    for hook in ("native", "python"):
        monkeypatch.setenv("TENSORSAN_HOOK", hook)
        recorder = RunRecorder(Recording(), undo=True)
        recorder.start()
        training(model, make=lambda weights: torch.optim.SGD(weights, lr=0.1))(x)
        tapes.append(recorder.stop())

    def forward_pass(tape):
        made = [each for each in tape.results if each.when == ("forward", 1, False, False) and each.parents]
        return [
            (each.op, each.kind, each.place.line, each.shape, [tape.results[at].op for at in each.parents])
            for each in made
        ]

    assert not tapes[0].gaps and len(forward_pass(tapes[0])) >= 8
    assert forward_pass(tapes[0]) == forward_pass(tapes[1])
    native, python = ([tape.sketches["sums"][each.sketches[0]] for each in tape.outputs] for tape in tapes)
    np.testing.assert_allclose(native, python, rtol=1e-3, atol=1e-4)


def test_trace_inside_a_recording_hides_nothing():
    def traced(x, factor):
        with ts.trace():
            y = x.tanh() * factor
        return y.exp()

    report = ts.compare(lambda x: traced(x, 2), (torch.randn(8, 16),), against=lambda x: traced(x, 3))
    assert "* factor" in source_of(report, "different_computation")


class Holder(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.register_buffer("values", values)

    def forward(self, x):
        return x * self.values


WAYS_OUT = {
    "to_dlpack": lambda x: torch.to_dlpack(x),
    "to_dlpack, imported before": torch.to_dlpack,
    "script": lambda x: torch.jit.script(Holder(x)).save_to_buffer(),
    "frozen script": lambda x: torch.jit.freeze(torch.jit.script(Holder(x).eval())).save_to_buffer(),
    "export": lambda x, save=torch.export.save: save(torch.export.export(Holder(x), (torch.ones(1),)), io.BytesIO()),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("leave", WAYS_OUT.values(), ids=WAYS_OUT)
def test_every_way_out_is_compared(leave):
    def program(x, factor=2):
        leave(x.sin() * factor)
        return x.cos()

    report = ts.compare(program, (torch.randn(32),), against=lambda x: program(x, 3))
    assert "* factor" in source_of(report, "different_computation")


def by_hand(model, x, updates):
    while True:
        for _ in range(3):
            model(x).square().mean().backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad
        updates.append(model.zero_grad())


def with_penalty(model, x, updates):
    weights = list(model.parameters())
    while True:
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        weights[0].data -= torch.autograd.grad(slope.square().sum(), weights[0])[0]
        updates.append(None)


def functional(model, x, updates):
    while True:
        x = x - 0.1 * torch.func.grad(lambda x: x.square().sum())(x)
        updates.append(None)


def with_optimizer(model, x, updates):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        for _ in range(3):
            optimizer.zero_grad()
            model(x).sum().backward()
        updates.append(None)
        optimizer.step()


@pytest.mark.parametrize("loop", [by_hand, with_penalty, functional, with_optimizer])
@pytest.mark.parametrize("is_last_run", [False, True])
def test_steps_end_any_training_loop(loop, is_last_run):
    class Updates(list):
        def append(self, item):
            assert len(self) < 2
            super().append(item)

    run, updates = Tracer(TraceOptions()) if is_last_run else RunRecorder(Recording(steps=2)), Updates()
    run.start()
    if is_last_run:
        run.frontend.end_after(2)
    try:
        with pytest.raises(SystemExit):
            loop(nn.Linear(4, 4), torch.randn(2, 4), updates)
    finally:
        seen = run.stop()
    assert len(updates) == 2 and not (seen.unchecked if is_last_run else seen.gaps)
