"""Training loops as people write them: with counters, schedulers, several optimizers, and interruptions."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, StepLR
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

import tensorsan as ts
from guard.training import Run, batches, failure, mark_of, skipped


@pytest.mark.parametrize("reentrant", [True, False])
def test_everything_at_once(reentrant, caplog):
    def train(data, guarded):
        run = Run()
        run.model[4].bias.requires_grad_(False)
        average, scheduler = AveragedModel(run.model), OneCycleLR(run.optimizer, 0.01, total_steps=20)

        def step(batch, number):
            x = batch["x"].clone().requires_grad_()
            with torch.autocast("cpu", torch.bfloat16):
                loss = checkpoint(lambda x: run.loss({**batch, "x": x}), x, use_reentrant=reentrant)
            (loss / 2).backward()
            if number % 2:
                nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
                run.optimizer.step()
                run.optimizer.zero_grad(set_to_none=False)
                scheduler.step()
                average.update_parameters(run.model)

        step = run.guard(on_fault="skip")(step) if guarded else step
        for number, batch in enumerate(data):
            step(batch, number)
        return run.state(), [weight.tolist() for weight in average.parameters()], scheduler.get_last_lr()

    data = batches(8, backward=4)
    assert train(data, guarded=True) == train(data[:4] + data[6:], guarded=False)
    assert [mark_of(report.findings[0]) for report in skipped(caplog)] == ["backward"]


class Counting(Run):
    calls = 0

    def step(self, batch):
        self.loss(batch).backward()
        self.calls += 1
        if self.calls % 3 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()


@pytest.mark.parametrize("place", [3, 4, 5])
def test_replay_does_not_advance_the_counter_of_an_accumulation(place, tmp_path):
    data, run, plain = batches(9, forward=place), Counting(), Counting()
    list(map(run.guard(on_fault="skip", dump=tmp_path)(run.step), data))
    list(map(plain.step, data[:3] + data[6:]))
    assert (run.calls, run.state()) == (9, plain.state())


@pytest.mark.parametrize("rate", [0.5, torch.tensor(0.5)])
def test_bad_second_update_counts_once_and_towards_max_skips(rate):
    first, second, calls = Run(optimizer="sgd"), Run(), 0
    first.optimizer.param_groups[0]["lr"] = rate * 1
    scheduler = StepLR(first.optimizer, 1, gamma=0.5)

    @ts.guard([first.model, second.model], [first.optimizer, second.optimizer], on_fault="skip", max_skips=1)
    def step(one, other):
        nonlocal calls
        calls += 1
        first.step(one)
        scheduler.step()
        second.step(other)

    step(*batches(2, forward=1))
    failure(step, *batches(2, forward=1))
    assert (calls, scheduler.last_epoch, first.optimizer.param_groups[0]["lr"]) == (2, 2, 0.125)


def test_step_that_is_run_again_for_a_mask_warms_up_once():
    def train(guarded):
        run, calls = Run(), 0
        run.model.register_buffer("mask", None)

        def step(batch):
            nonlocal calls
            calls += 1
            run.optimizer.param_groups[0]["lr"] = calls / 100
            run.model.mask = torch.full((2, 2), -math.inf).triu(1)
            run.step(batch)

        list(map(run.guard()(step) if guarded else step, batches(3)))
        return calls, run.state()

    assert train(guarded=True) == train(guarded=False)


class Masking(Counting):
    def __init__(self, first):
        super().__init__()
        self.first = first
        self.model.register_buffer("mask", None)

    def loss(self, batch):
        if batch is self.first:
            self.model.mask = torch.full((2, 2), -math.inf).triu(1)
        return super().loss(batch)


@pytest.mark.parametrize("place", [3, 4, 5])
def test_mask_that_appears_in_a_counted_accumulation_costs_no_update(place):
    data = batches(9)
    run, plain = Masking(data[place]), Masking(data[place])
    list(map(run.guard()(run.step), data))
    list(map(plain.step, data))
    assert (run.calls, run.state()) == (9, plain.state())


def test_gradients_outlast_a_mask_that_upsets_a_hidden_counter():
    data, calls = batches(2), []
    run, plain = Masking(data[1]), Masking(data[1])

    @run.guard()
    def step(batch):
        run.loss(batch).backward()
        calls.append(None)
        if len(calls) == 2:
            run.optimizer.step()

    for batch in data:
        step(batch)
        plain.loss(batch).backward()
    assert torch.equal(run.model[0].weight.grad, plain.model[0].weight.grad)


def test_evaluation_has_its_own_run_of_skips():
    run, (good, bad) = Run(), batches(2, forward=1)
    guard = run.guard(on_fault="skip", max_skips=1)
    train, evaluate = guard(run.step), guard(torch.no_grad()(run.loss))
    assert train(bad) is None
    assert [evaluate(batch) is None for batch in (bad, good, bad, good)] == [True, False, True, False]
    failure(train, bad)


def test_harm_is_blamed_on_the_optimizer_of_that_weight():
    run = Run()
    weights = list(run.model.parameters())
    optimizers = torch.optim.SGD(weights[:2], math.inf), torch.optim.AdamW(weights[2:])

    @ts.guard(run.model, optimizers)
    def step(batch):
        run.loss(batch).backward()
        optimizers[0].step()  # update
        optimizers[1].step()

    step(*batches(1))
    (finding,) = failure(step, *batches(1)).findings
    assert (mark_of(finding), finding.origin.op, finding.origin.step) == ("update", "SGD.step", 0)


@pytest.mark.parametrize("goes_on", ["unguarded", "newly guarded"])
@pytest.mark.parametrize("inside", [True, False])
def test_guard_that_is_left_after_a_fault_holds_no_later_update(goes_on, inside):
    run, plain, (bad, *good) = Run(), Run(), batches(3, forward=0)
    old = run.guard()(run.step if inside else lambda batch: run.loss(batch).backward())
    failure(old, bad)
    if goes_on == "unguarded" and not inside:
        run.optimizer.step()
    list(map(run.step if goes_on == "unguarded" else run.guard()(run.step), good))
    list(map(plain.step, good))
    assert run.state() == plain.state()


def test_error_in_a_windows_first_call_drops_all_of_it():
    def train(run, data, decorate):
        step = decorate(lambda batch: ts.check(run.loss(batch), "loss").backward())
        for number, batch in enumerate(data):
            step(batch)
            if number % 2:
                run.optimizer.step()
                run.optimizer.zero_grad()
        return run.state()

    data, run = batches(6, forward=2), Run()
    assert train(run, data, run.guard(on_fault="skip")) == train(Run(), data[:2] + data[4:], lambda step: step)


def test_interrupted_replay_leaves_the_state_as_before_the_step():
    run, runs = Run(), []

    @run.guard()
    def step(batch):
        run.loss(batch).backward()
        runs.append(None)
        if len(runs) == 2:
            raise KeyboardInterrupt
        run.optimizer.step()

    before = run.state()
    with pytest.raises(KeyboardInterrupt):
        step(*batches(1, input=0))
    assert run.state() == before and all(weight.grad is None for weight in run.model.parameters())


@pytest.mark.parametrize("way", ["grad", "backward"])
def test_result_of_inference_that_differentiates_is_counted(way):
    model = nn.Linear(1, 1).requires_grad_(False)

    @ts.guard(model)
    def forces(places):
        places = places.detach().requires_grad_()
        energy = model(places.square().sum(-1, keepdim=True).sqrt()).sum()  # origin
        return torch.autograd.grad(energy, places)[0] if way == "grad" else (energy.backward(), places.grad)[1]

    assert forces(torch.ones(2, 3)).isfinite().all()
    (finding,) = failure(forces, torch.zeros(2, 3)).findings
    assert (mark_of(finding), finding.cause) == ("origin", "singular_derivative")


def test_each_calls_own_generator_is_rewound():
    run, (batch,) = Run(), batches(1)
    step = run.guard()(lambda noise: run.step({**batch, "divisor": (torch.rand((), generator=noise) > 0.1).float()}))
    (finding,) = failure(list, (step(torch.Generator().manual_seed(seed)) for seed in range(50))).findings
    assert mark_of(finding) == "forward" and finding.origin.step > 0


def accumulate(data, loop, lengths=(4,), **options):
    run = Run()

    def backward(batch):
        (loss := run.loss(batch)).backward()
        return loss

    step = run.guard(**options)(backward) if options else backward
    data, lengths = iter(data), itertools.cycle(lengths)
    while window := list(itertools.islice(data, next(lengths))):
        if loop(step, window):
            run.optimizer.step()
            run.optimizer.zero_grad()
    return run.state()


def last_decides(step, window):
    return list(map(step, window))[-1] is not None


def breaks_off(step, window):
    return all(step(batch) is not None for batch in window)


def catches(step, window):
    try:
        return breaks_off(step, window)
    except ts.NumericsError:
        return False


def takes_no_result(step, window):
    for batch in window:
        step(batch)
    return True


@pytest.mark.parametrize(
    ("loop", "length", "faults"),
    [
        (last_decides, 4, {"forward": 3}),
        (last_decides, 4, {"forward": 3, "input": 7}),
        (last_decides, 4, {"forward": 2}),
        (last_decides, 1, {"forward": 0}),
        (breaks_off, 4, {"forward": 1}),
        (catches, 4, {"forward": 0}),
        (takes_no_result, 4, {"forward": 1}),
    ],
)
def test_fault_before_the_first_update_costs_only_its_window(loop, length, faults):
    data, on_fault = batches(12, **faults), "raise" if loop is catches else "skip"
    assert accumulate(data, loop, [length], on_fault=on_fault) == accumulate(
        data[length * len(faults) :], loop, [length]
    )


@pytest.mark.parametrize("length", [1, 4])
def test_windows_of_two_lengths_lose_only_the_bad_one(length):
    data = batches(10 + length, forward=5)
    found = accumulate(data, last_decides, [4, 1, length, 1, 4], on_fault="skip")
    assert found == accumulate(data[:5] + data[5 + length :], last_decides, [4, 1, 1, 4])


def test_rest_of_a_first_window_that_may_be_the_next_is_applied(caplog):
    data = batches(4, forward=1)
    assert accumulate(data, last_decides, on_fault="skip") == accumulate(data[2:], last_decides)
    assert "with the 2 calls since the fault" in caplog.text


def test_first_window_whose_update_is_in_the_function_is_dropped_whole():
    class Returning(Counting):
        def step(self, batch):
            return super().step(batch) or self.calls

    data, run, plain = batches(6, forward=0), Returning(), Returning()
    results = list(map(run.guard(on_fault="skip")(run.step), data))
    list(map(plain.step, data[3:]))
    assert (results, run.state()) == ([None, 2, None, 4, 5, 6], plain.state())
