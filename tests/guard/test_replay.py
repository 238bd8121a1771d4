"""A replay gives the right origin, or says why it gives none."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

import tensorsan as ts
from guard.training import Run, batches, failure, mark_of


def no_origin(step, *args):
    report = failure(step, *args)
    (finding,) = report.findings
    assert (finding.origin.file, finding.origin.op, finding.origin.module) == (None, None, None)
    assert report.tensors and not any(row.finite for row in report.tensors)
    assert report.tensors[0].name in finding.explanation
    return finding.explanation


def test_random_state_is_replayed(device):
    run, own, numpys, draws = Run(device), torch.Generator(), np.random.default_rng(0), []

    @run.guard(on_fault="skip")
    def step(batch):
        shared = random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, device=device).item()
        draws.append((*shared, torch.rand(1, generator=own).item(), numpys.random()))
        return run.step(batch)

    for batch in batches(2, device, forward=0):
        step(batch)
    assert draws[0] == draws[1] and not set(draws[1]) & set(draws[2])


def test_autocast_around_the_call_is_replayed(device):
    run = Run(device)
    run.model[0].weight.data[0, 0] = 1e5
    with torch.autocast(device, torch.float16):
        (finding,) = failure(run.guard()(run.step), *batches(1, device)).findings
        assert torch.is_autocast_enabled(device)
    assert (finding.cause, finding.origin.module) == ("cast_overflow", "0")


class Loop:
    def __init__(self, run, data):
        self.run, self.stream = run, iter(data)

    def fetch(self):
        return next(self.stream)

    def step(self):
        return self.run.step(self.fetch())


@pytest.mark.parametrize("way", ["argument", "closure", "attribute"])
def test_iterator_is_not_consumed_again(way):
    run = Run()
    loop = Loop(run, batches(2, backward=0, forward=1))
    stream = loop.stream
    step, *args = {
        "argument": (lambda items: run.step(next(items)), stream),
        "closure": (lambda: run.step(next(stream)),),
        "attribute": (loop.step,),
    }[way]
    assert "consumes the iterator" in no_origin(run.guard()(step), *args)
    assert len(list(stream)) == 1


def test_hidden_source_of_data_gives_no_wrong_origin():
    run, data = Run(), batches(2, forward=0, input=1)
    assert "other data" in no_origin(run.guard()(lambda: run.step(data.pop(0))))


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch["x"].log_(),
        lambda batch: batch["x"].data.sub_(1).log_(),
        lambda batch: batch.update(x=batch["x"].log()),
    ],
)
def test_batch_that_is_changed_in_place(change):
    run = Run()
    step = run.guard()(lambda batch: (change(batch), run.step(batch)))
    batch = batches(1)[0]
    batch["x"] += 4
    batch["x"][0, 0] = -1
    assert "changes batch['x'] in place" in no_origin(step, batch)


def test_optimizer_that_the_guard_was_not_given():
    run = Run()
    assert "(AdamW) that the guard was not given" in no_origin(ts.guard()(run.step), *batches(1, forward=0))


def test_gradients_from_outside_the_step():
    run = Run()
    run.loss(*batches(1, backward=0)).backward()
    assert "come from outside it" in no_origin(run.guard()(lambda: run.optimizer.step()))


def flaky(run, fails):
    state = {"runs": 0}

    def step(batch):
        state["runs"] += 1
        return run.step({**batch, "divisor": batch["divisor"] * (not fails(state["runs"]))})

    return run.guard()(step)


def test_nothing_fails_twice():
    assert "nothing fails twice" in no_origin(flaky(Run(), lambda runs: runs == 1), *batches(1))


def test_only_the_unwatched_step_fails():
    assert "fails again when nothing watches" in no_origin(flaky(Run(), lambda runs: runs != 2), *batches(1))


def test_only_the_compiled_step_fails():
    def miscompile(graph, _):
        return lambda *args: [output * math.nan for output in graph(*args)]

    run = Run()
    run.loss = torch.compile(run.loss, backend=miscompile)
    assert "Only the compiled step fails" in no_origin(run.guard()(run.step), *batches(1))


@pytest.mark.parametrize("compiled", ["model", "step", "guarded step"])
def test_compiled_step_stays_compiled_and_is_replayed_eagerly(device, compiled):
    torch.compiler.reset()
    graphs, runs = [], itertools.count()

    def backend(graph, _):
        graphs.append(graph)
        return lambda *args: (next(runs), graph(*args))[1]

    run = Run(device, "sgd")
    if compiled == "model":
        run.model = torch.compile(run.model, backend=backend, fullgraph=True)
    step = run.guard()(torch.compile(run.step, backend=backend) if compiled == "step" else run.step)
    step = torch.compile(step, backend=backend) if compiled == "guarded step" else step
    *good, bad = batches(5, device, backward=4)
    made = [(step(batch), len(graphs))[1] for batch in good]
    assert made[1] == made[-1] > 0 and next(runs) >= len(good)
    before = run.state()
    assert mark_of(failure(step, bad).findings[0]) == "backward"
    assert run.state() == before


def test_compilers_own_backward_pass_is_not_the_steps(device):
    run = Run(device, "fused")
    run.loss = torch.compile(
        run.loss, **({"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"})
    )
    step = run.guard()(run.step)
    *good, bad = batches(5, device, backward=4)
    for batch in good:
        step(batch)
    assert mark_of(failure(step, bad).findings[0]) == "backward"
    assert step(good[0]).isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adamw", "fused"])
def test_healthy_step_has_a_launch_for_the_output_and_one_for_the_rest_and_no_wait(optimizer):
    run = Run("cuda", optimizer)
    step, data = run.guard()(run.step), batches(3, "cuda")
    step(data[0]), step(data[1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            step(data[2])
            torch.cuda.set_sync_debug_mode("default")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("tensorsan_census" in event.name for event in profiler.events()) == 2
