"""Updates that are made in unusual ways, none of which may harm a weight."""

import math

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adam, Optimizer

import tensorsan as ts
from guard.training import Run, batches, failure, mark_of, skipped
from tensorsan._guard.torch import closures

FORMS = pytest.mark.parametrize("form", ["loop", "function"])


class SAM(Optimizer):
    """It climbs along the gradient that is there, takes the closure's gradient at the top, and steps from the start."""

    def __init__(self, weights):
        super().__init__(weights, {})
        self.base = Adam(self.param_groups)

    @torch.no_grad()
    def step(self, closure):
        weights = self.param_groups[0]["params"]
        norm = nn.utils.get_total_norm([weight.grad for weight in weights])
        for weight in weights:
            self.state[weight]["start"] = weight.data.clone()
            weight.data.add_(weight.grad * 0.05 / norm)
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for weight in weights:
            weight.data = self.state[weight]["start"]
        self.base.step()


class ClosureFirst(Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self, closure):
        return closure()


def guarded(form, step, *parts, **options):
    guard = ts.guard(*parts, **options)
    return guard(step) if form == "function" else step


def sam_run(data, form=None):
    run = Run(data[0][0]["x"].device)
    run.optimizer = SAM(run.model.parameters())

    def step(first, second):
        run.optimizer.zero_grad()
        run.loss(first).backward()
        run.optimizer.step(lambda: run.loss(second).backward())

    step = guarded(form, step, run.model, run.optimizer, on_fault="skip") if form else step
    for pair in data:
        step(*pair)
    return run.state()


@FORMS
@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.parametrize("which_pass", [0, 1])
@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_sam_skips_a_fault_in_either_pass(form, bad, which_pass, fault, caplog, device):
    passes = [batches(4, device), batches(4, device)]
    passes[which_pass] = batches(4, device, **{fault: bad})
    data = list(zip(*passes, strict=True))
    assert sam_run(data, form) == sam_run(data[:bad] + data[bad + 1 :])
    ((finding,),) = (report.findings for report in skipped(caplog))
    assert finding.symptom.step == bad and (form == "loop" or mark_of(finding) == fault)


def test_weights_that_were_too_large_to_copy_are_said_to_have_moved(monkeypatch):
    monkeypatch.setattr(closures, "_MOST_BYTES_IN_DOUBT", 0)
    report = failure(sam_run, [(*batches(1), *batches(1, forward=0))], "loop")
    assert "weights are harmed" in report.warnings[0].what
    data = list(zip(batches(2), batches(2, forward=1), strict=True))
    assert sam_run(data, "loop") == sam_run(data[:1])


def test_optimizer_that_calls_its_closure_first_is_copied_only_once():
    run = Run()
    ts.guard(run.model, optimizer := ClosureFirst(run.model.parameters()))
    assert closures.ClosureStep(optimizer).can_undo
    optimizer.step(lambda: run.loss(*batches(1)).backward())
    assert not closures.ClosureStep(optimizer).can_undo


def lbfgs_run(bounds, form=None, **options):
    """Its line search leaves the domain of the logarithm if the bound is high."""
    weight = nn.Parameter(torch.tensor([4.0, 3.0]))
    optimizer = LBFGS([weight], lr=0.5, max_iter=4)

    def step(bound):
        def closure():
            optimizer.zero_grad()
            loss = (weight.square() + 0 * (weight - bound).log()).sum()  # origin
            loss.backward()
            return loss

        return optimizer.step(closure)

    step = guarded(form, step, None, optimizer, **options) if form else step
    losses = [step(bound) for bound in bounds]
    return weight.tolist(), optimizer.state[weight]["func_evals"], losses


@FORMS
def test_lbfgs_is_put_back_when_a_later_closure_goes_bad(form, caplog):
    *found, losses = lbfgs_run([2.5, -9, -9], form, on_fault="skip")
    assert found == list(lbfgs_run([-9, -9])[:2])
    assert losses[0] is None if form == "function" else losses[0].isnan()
    (report,) = skipped(caplog)
    assert not report.warnings and (form == "loop" or mark_of(report.findings[0]) == "origin")


@FORMS
def test_weights_that_lbfgs_spoils_between_closures_are_put_back(form):
    weight = nn.Parameter(torch.ones(2))
    optimizer = LBFGS([weight], lr=3e38, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := (weight.cos() * 4).sum()).backward()
        return loss

    step = guarded(form, lambda: optimizer.step(closure), None, optimizer)
    weight.data[0] = -3e38
    before = weight.tolist()
    (finding,) = failure(step).findings
    assert finding.origin.op == "LBFGS.step" and "put them back" in finding.explanation
    assert weight.tolist() == before


def test_second_step_on_a_skipped_gradient_is_held_too():
    def train(data, **options):
        run = Run(optimizer="sgd")
        if options:
            run.guard(**options)
        for batch in data:
            run.optimizer.zero_grad()
            run.loss(batch).backward()
            run.optimizer.step()
            run.optimizer.step()
        return run.state()

    data = batches(3, forward=1)
    assert train(data, on_fault="skip") == train(data[::2])


def test_gradients_that_a_graph_writes_to_stay_after_a_skip():
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = static = torch.zeros(1)
    ts.guard(None, optimizer := SGD([weight], 1.0), on_fault="skip")
    for value in (1, math.nan, 2):
        static.data.fill_(value)
        optimizer.step()
    assert weight.item() == -3


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adamw", "fused"])
def test_loop_that_replays_a_cuda_graph_goes_on_after_a_skip(optimizer):
    def train(data, **options):
        run, static = Run("cuda", optimizer), batches(1, "cuda")[0]
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            run.loss(static).backward()
        torch.cuda.synchronize()
        run.optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run.loss(static).backward()
        if options:
            run.guard(**options)
        for batch in data:
            for name, tensor in static.items():
                tensor.copy_(batch[name])
            graph.replay()
            run.optimizer.step()
        return run.state()

    data = batches(5, "cuda", input=2)
    assert train(data, on_fault="skip") == train(data[:2] + data[3:])


def two_optimizers():
    model = nn.Linear(1, 1)
    return model, SGD([model.weight], 0.1), SGD([model.bias], 0.1)


@FORMS
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("when", ["before both updates", "between them"])
def test_gradient_that_the_program_spoils_is_not_applied(form, scaled, when):
    model, first, second = two_optimizers()
    scaler = torch.amp.GradScaler("cpu", 4.0, enabled=scaled)

    def step():
        scaler.scale(model(torch.ones(1))).backward()
        scaler.unscale_(first)
        scaler.unscale_(second)
        for optimizer in (first, second):
            if (optimizer is first) == (when == "before both updates"):
                model.bias.grad.data /= 0  # origin
            scaler.step(optimizer)

    (finding,) = failure(guarded(form, step, model, [first, second])).findings
    assert model.bias.isfinite() and (form == "loop" or mark_of(finding) == "origin")


@FORMS
def test_overflow_that_clipping_spreads_is_left_to_the_scaler(form, caplog):
    model, first, second = two_optimizers()
    scaler, before = torch.amp.GradScaler("cpu", 4.0), model.bias.item()

    def step():
        scaler.scale(model(torch.ones(1))).backward()
        model.weight.grad.fill_(math.nan)
        scaler.unscale_(first)
        scaler.unscale_(second)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(first)
        scaler.step(second)
        scaler.update()

    guarded(form, step, model, [first, second])()
    assert (model.bias.item(), scaler.get_scale(), skipped(caplog)) == (before, 2.0, [])


def test_function_that_bypasses_its_scaler():
    model, optimizer, _ = two_optimizers()
    scaler = torch.amp.GradScaler("cpu", 2.0**127)

    @ts.guard(model, optimizer)
    def step():
        scaler.scale(model(torch.full((1,), 4.0))).backward()
        optimizer.step()

    failure(step)
    assert model.weight.isfinite()


def test_gradient_that_is_spoilt_after_the_function_has_returned(caplog, device):
    def train(data, bad=None):
        run = Run(device, "fused")
        step = run.guard(on_fault="skip")(lambda batch: run.loss(batch).backward())
        for batch in data:
            step(batch)
            run.model[0].bias.grad.data /= batch is not bad
            run.optimizer.step()
            run.optimizer.zero_grad()
        return run.state()

    data = batches(3, device)
    assert train(data, data[1]) == train(data[::2])
    ((finding,),) = (report.findings for report in skipped(caplog))
    assert (finding.cause, finding.symptom.step) == ("outside_model", 1) and "0.bias.grad" in finding.explanation


class TwoStepSAM(Optimizer):
    """Like some in use, it keeps a mean of the gradients, steps back by subtraction, and goes on after its base."""

    def __init__(self, weights):
        super().__init__(weights, {})
        self.base_optimizer = Adam(self.param_groups)

    @torch.no_grad()
    def first_step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["climb"] = self.state[weight].get("climb", 0) / 2 + weight.grad / 20
            weight += self.state[weight]["climb"]
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= self.state[weight]["climb"]
        self.base_optimizer.step()
        for weight in self.param_groups[0]["params"]:
            weight *= 0.99


class GSAM(TwoStepSAM):
    """It is given its closure before the step, and stops the running statistics for the second pass."""

    def step(self, closure=None):
        closure = closure or self.forward_backward_func
        closure()
        self.first_step()
        momentum, self.norm.momentum = self.norm.momentum, 0
        closure()
        self.second_step()
        self.norm.momentum = momentum


@FORMS
@pytest.mark.parametrize("kind", [TwoStepSAM, GSAM])
@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.parametrize("which_pass", [0, 1])
def test_sam_that_is_given_no_closure(form, kind, bad, which_pass, caplog):
    def train(data, form=None):
        run = Run()
        optimizer = run.optimizer = kind(run.model.parameters())
        optimizer.norm = run.model[1]

        def step(*pair):
            passes = list(pair)
            optimizer.zero_grad()
            optimizer.forward_backward_func = backward = lambda: run.loss(passes.pop(0)).backward()
            if kind is GSAM:
                optimizer.step()
                return
            for half in (optimizer.first_step, optimizer.second_step):
                backward()
                half()

        step = guarded(form, step, run.model, optimizer, on_fault="skip") if form else step
        for pair in data:
            step(*pair)
        return run.state()

    passes = [batches(4), batches(4)]
    passes[which_pass] = batches(4, forward=bad)
    data = list(zip(*passes, strict=True))
    assert train(data, form) == train(data[:bad] + data[bad + 1 :])
    ((finding,),) = (report.findings for report in skipped(caplog))
    assert finding.origin.op != "Adam.step" and "was not given" not in caplog.text


class ClosureSAM(TwoStepSAM):
    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


def test_sam_whose_first_step_moves_nothing_is_still_undone():
    def train(data, **options):
        run = Run()
        run.optimizer = ClosureSAM(run.model.parameters())
        if options:
            run.guard(**options)
        for number, batch in enumerate(data):
            run.optimizer.zero_grad()
            (run.loss(data[0]) * bool(number)).backward()
            run.optimizer.step(lambda batch=batch: run.loss(batch).backward())
        return run.state()

    data = batches(3, forward=1)
    assert train(data, on_fault="skip") == train(data[::2])


def test_closure_that_clears_bad_gradients_does_not_run_twice():
    """Under DDP, the other ranks would not join its second run."""
    run, calls = Run(), []
    ts.guard(run.model, optimizer := SAM(run.model.parameters()), on_fault="skip")
    before = run.state()
    run.loss(*batches(1, backward=0)).backward()
    optimizer.step(lambda: (calls.append(optimizer.zero_grad()), run.loss(*batches(1)).backward()))
    assert len(calls) == 1 and run.state() == before


@FORMS
def test_skips_of_a_scaler_are_told_ever_less_often(form, caplog):
    run, scaler = Run(), torch.amp.GradScaler("cpu", 64.0)

    def step(batch):
        run.optimizer.zero_grad()
        scaler.scale(run.loss(batch)).backward()
        scaler.step(run.optimizer)
        scaler.update()

    step, (good, bad) = guarded(form, step, run.model, run.optimizer), batches(2, backward=1)
    for batch in (bad, good, bad, good, bad, bad, bad):
        step(batch)
    assert [record.args[:3] for record in caplog.records if "scaler" in record.msg] == [
        (2, 2, 32),
        (4, 3, 16),
        (6, 5, 4),
    ]
