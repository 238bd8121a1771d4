"""Habits of real loops, beside which the guard must neither miss a batch nor lose one."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, Optimizer
from torch.optim.swa_utils import AveragedModel

import tensorsan as ts
from guard.training import skipped
from tensorsan._guard.options import Options
from tensorsan._guard.torch.automatic import AutomaticGuard

BAD = 3


class Net(nn.Module):
    def __init__(self, norm=True):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4) if norm else nn.Identity())
        self.rare = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.body(x.log())


class Subclass(Adam):
    def step(self, closure=None):
        return super().step(closure)


class Lookahead(Optimizer):
    """Like the usual ones, it never runs `Optimizer.__init__`."""

    def __init__(self, weights):
        self.base = Adam(weights)
        self.param_groups, self.state = self.base.param_groups, self.base.state

    def zero_grad(self):
        self.base.zero_grad()

    def step(self):
        self.base.step()


def loss_of(output):
    return (output - 1).square().mean()


def train(model, optimizer, data, before=lambda x: None):
    for x in data:
        before(x)
        optimizer.zero_grad()
        loss_of(model(x)).backward()
        optimizer.step()
    return model


def guarded(guard, model, kind=Adam):
    optimizer = kind(model.parameters())
    guard(model, optimizer)
    return model, optimizer


def scripted(guard, data):
    with torch.jit.optimized_execution(False):
        return train(*guarded(guard, torch.jit.script(Net())), data)


def subclass(guard, data):
    Adam(Net().parameters())  # only now does `Adam.step` run the hooks too
    return train(*guarded(guard, Net(), Subclass), data)


def lookahead(guard, data):
    return train(*guarded(guard, Net(), Lookahead), data)


def later_stage(guard, data):
    model = train(*guarded(guard, Net()), data[:2])
    return train(model, SGD(model.parameters(), 0.01), data[2:])


def pseudo_labels(guard, data):
    model, optimizer = guarded(guard, Net())
    return train(model, optimizer, data, torch.no_grad()(model))


def evaluation_with_gradients(guard, data):
    model, optimizer = guarded(guard, Net())

    def evaluate(x):
        model.eval()
        for _ in range(70 if x is data[BAD] else 0):
            model(torch.full_like(x, torch.nan))
        model.train()

    return train(model, optimizer, data, evaluate)


def gradients_kept(guard, data):
    model, optimizer = guarded(guard, Net())
    for x in data:
        loss_of(model(x) * (model.rare if x is data[0] else 1)).backward()
        optimizer.step()
        assert all(weight.grad.isfinite().all() for weight in model.parameters())
        optimizer.zero_grad(set_to_none=False)
    return model


def beside_another_model(guard, data):
    return train(*guarded(guard, Net()), data, lambda x: torch.ones((), requires_grad=True).backward())


def weight_average(guard, data):
    model, optimizer = guarded(guard, Net())
    average = AveragedModel(model)
    for x in data:
        average.update_parameters(train(model, optimizer, [x]))
    return average


def own_skip(guard, data):
    model, optimizer = guarded(guard, Net(norm=False))
    for x in data:
        optimizer.zero_grad(set_to_none=False)
        (loss := loss_of(model(x))).backward()
        if loss.isfinite():
            optimizer.step()
    return model


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "loop",
    [
        beside_another_model,
        scripted,
        subclass,
        lookahead,
        later_stage,
        pseudo_labels,
        evaluation_with_gradients,
        gradients_kept,
        weight_average,
        own_skip,
    ],
)
def test_skipping_is_like_never_seeing_the_batch(loop, caplog):
    data = list(torch.rand(6, 8, 4) + 0.5)
    data[BAD][1, 1] = -1
    torch.manual_seed(0)
    expected = loop(lambda *_: None, data[:BAD] + data[BAD + 1 :]).state_dict()
    torch.manual_seed(0)
    found = loop(lambda *given: ts.guard(*given, on_fault="skip"), data).state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    origins = [(report.findings[0].origin.op, report.findings[0].origin.step) for report in skipped(caplog)]
    assert origins == [("aten.log", BAD)] * (loop is not own_skip)


@pytest.mark.parametrize("way", ["scaler left out", "autograd.grad", "changed in place"])
def test_gradients_are_checked_as_the_optimizer_finds_them(way):
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu", enabled=way == "scaler left out")
    first, second = SGD([model.weight], 0.1), SGD([model.bias], 0.1)
    ts.guard(model, [first, second])
    with pytest.raises(ts.NumericsError, match=r"gradient"):
        if way == "scaler left out":
            scaler.scale((model(torch.ones(1)) * 0).sqrt()).backward()
        else:
            model(torch.ones(1)).backward()
            first.step()
        if way == "autograd.grad":
            (model.bias.grad,) = torch.autograd.grad(model(torch.ones(1)) / 0, model.bias)
        elif way == "changed in place":
            model.bias.grad /= 0
        second.step()
    assert model.bias.isfinite()


def test_runs_of_a_sweep_and_of_threads_are_guarded_apart(caplog):
    automatic = AutomaticGuard(Options("skip"), lambda: None)

    def make():
        model = nn.Linear(2, 1)
        automatic._adopt(optimizer := SGD(model.parameters(), 0.01))
        return model, optimizer

    def run(model, optimizer, bad, meet=lambda: None):
        for step in range(4):
            optimizer.zero_grad()
            model(torch.full((2,), torch.nan if step == bad else 1.0)).sum().backward()
            meet()
            optimizer.step()
            meet()

    run(*(dead := make()), None)
    dead[0].weight.grad.fill_(torch.nan)
    run(*make(), 1)
    meet = threading.Barrier(2, timeout=60).wait
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda given: run(*given), [(*make(), bad, meet) for bad in (2, None)]))
    assert [report.findings[0].origin.step for report in skipped(caplog)] == [1, 2]


def test_buffers_of_a_model_that_only_a_compiled_step_calls_are_guarded():
    model, data = Net(), torch.rand(3, 8, 4) + 0.5
    data[1, 0, 0] = -1
    AutomaticGuard(Options("skip"), lambda: None)._adopt(optimizer := SGD(model.parameters(), 0.01))
    forward = torch.compile(lambda x: loss_of(model(x)), backend="eager")
    for x in data:
        optimizer.zero_grad()
        forward(x).backward()
        optimizer.step()
    assert model.body[1].running_mean.isfinite().all() and model.body[1].num_batches_tracked == 2


@pytest.mark.parametrize("bad", [0, 1])
def test_statistics_of_a_teacher_that_no_optimizer_has_are_guarded(bad):
    model, teacher, data = Net(), Net().requires_grad_(False), torch.rand(3, 8, 4) + 0.5
    data[bad, 0, 0] = -1
    AutomaticGuard(Options("skip"), lambda: None)._adopt(optimizer := SGD(model.parameters(), 0.01))
    train(model, optimizer, data, torch.no_grad()(teacher))
    assert teacher.body[1].running_mean.isfinite().all() and teacher.body[1].num_batches_tracked == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("form", ["loop", "function"])
def test_nan_of_an_evaluation_is_told_once(mode, form, caplog):
    model, _optimizer = guarded(ts.guard, Net().eval())

    def predict(x):
        with mode():
            return model(x).argmax(-1)

    predict = ts.guard(model)(predict) if form == "function" else predict
    for value, told in ((1.0, 0), (-1.0, 1), (-1.0, 1)):
        predict(torch.full((2, 4), value))
        assert caplog.text.count("output holds NaN in the evaluation at") == told
