"""What a recording sees, and that it leaves nothing behind."""

import threading

import numpy as np
import torch
from torch import nn

import tensorsan as ts
from compare.calls import Attention, assert_clean, mlp, source_of, training
from tensorsan._trace.results import Recording
from tensorsan._tracers.results import RunRecorder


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
