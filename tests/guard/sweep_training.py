"""Long runs under the guard: no healthy step is skipped, and planted spikes are found and explained.

It takes minutes. `PYTHONPATH=tests python tests/guard/sweep_training.py` prints the rates for docs/spikes.md.
"""

import collections
import contextlib
import itertools
import logging
from functools import partial

import pytest
from torch.optim import SGD

import tensorsan as ts
from guard.rough_programs import HELD_OUT, TUNED_ON, regression
from guard.spiking import FORMS, Job, corrupt, guarded, raise_rate, state
from health.programs import HEALTHY, set_rate, warm_up

PROGRAMS = HEALTHY | TUNED_ON | HELD_OUT
SEEDS = 100, 101, 102
STEPS, PLANTED_AT = 500, 30
JOBS = [
    {"optimizer": optimizer, "clip": clip, "own_loss": own_loss, "micro_batches": micro_batches}
    for optimizer, clip, own_loss, micro_batches in itertools.product(("sgd", "fused"), (0, 1), (0, 1), (1, 3))
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_healthy_run_is_left_alone(name, seed):
    run = PROGRAMS[name](seed)
    events = guarded(run.model, run.optimizer, run.step, partial(run.train, STEPS), FORMS[seed % 2])
    if name == "a rare class" and events:
        # Its first samples look like corrupt labels.
        assert events[-1].figures["skipped_steps"] <= 4
        pytest.xfail("a known limit")
    assert not [str(event.report) for event in events if event.report.findings]
    plain = PROGRAMS[name](seed)
    plain.train(STEPS)
    assert state(run.model, run.optimizer) == state(plain.model, plain.optimizer)


def first_finding(model, optimizer, step, train, form):
    events = []
    with contextlib.suppress(ts.NumericsError):
        guarded(model, optimizer, step, partial(train, events), form, events=events)
    return next((event.report.findings[0] for event in events if event.kind != "health"), None)


def until_found(train_one, steps):
    def train(events, step):
        for number in range(steps):
            train_one(number, step)
            if any(event.kind != "health" for event in events):
                return

    return train


def planted(what, times):
    """How each kind of job fares: "right", "missed", or what was said."""
    outcomes = collections.Counter()
    for seed, options in enumerate(JOBS, 200):
        last = options["micro_batches"] - 1
        plant = raise_rate(times) if what == "rate" else corrupt(what, times, micro_batch=last)
        job = Job({PLANTED_AT: plant}, seed, scaled=seed % 5 == 0, **options)
        train = until_found(job.take_step, PLANTED_AT + (50 if what == "rate" else 1))
        finding = first_finding(job.model, job.update, job.step, train, FORMS[seed // 3 % 2])
        rows = "rows 3, 17 of 32" + f", in micro-batch {last} of {last + 1}" * bool(last)
        said = finding and (finding.cause, finding.evidence, finding.origin.module)
        wanted = {"x": ("bad_batch", rows, "first"), "y": ("bad_batch", rows, None)}.get(what)
        is_right = said and (said == wanted if wanted else finding.cause == "divergence")
        outcomes["right" if is_right else said or "missed"] += 1
    return outcomes


@pytest.mark.parametrize(("what", "times"), [("y", 100), ("y", 1e6), ("x", 1e3), ("x", 1e6), ("rate", 1e4)])
def test_a_planted_spike_is_explained(what, times):
    assert planted(what, times) == {"right": len(JOBS)}


def warming(seed, steps, **options):
    run = regression(seed, **options)
    run.schedule = warm_up(steps)(run.optimizer)
    return run


DIVERGING = (
    partial(warming, steps=60, optimizer=SGD, lr=1.5),
    partial(warming, steps=60, optimizer=SGD, lr=0.5, size=lambda step: 2),
    partial(warming, steps=80, optimizer=partial(SGD, momentum=0.9), lr=1.5),
    partial(regression, optimizer=SGD, lr=0.3, size=lambda step: 8),
    partial(regression, optimizer=SGD, lr=0.01, changes={30: set_rate(30)}),
)


def causes_of_divergences(traced):
    """A rate at the edge of stability gives a level loss and then one leap, as a bad batch does."""
    causes = collections.Counter()
    for make, seed in itertools.product(DIVERGING, range(200, 220)):
        run = make(seed)
        if traced:
            with contextlib.suppress(ts.NumericsError), ts.trace() as trace:
                run.train(90)
            finding = next(iter(trace.report.findings), None)
        else:
            train = until_found(lambda _, step, run=run: run.train(1, step), 90)
            finding = first_finding(run.model, run.optimizer, run.step, train, FORMS[seed % 2])
        causes.update([finding.cause] if finding else [])
    return causes


@pytest.mark.parametrize("traced", [False, True])
def test_a_divergence_is_seldom_blamed_on_a_batch(traced):
    causes = causes_of_divergences(traced)
    assert causes["divergence"] >= 0.9 * causes.total() > 0


if __name__ == "__main__":
    logging.getLogger("tensorsan").setLevel(logging.CRITICAL)
    for what, times in itertools.product(("y", "x", "rate"), (10, 30, 100, 300, 1e3, 1e4)):
        print(what, times, dict(planted(what, times)))
    for traced in (False, True):
        print("trace" if traced else "guard", dict(causes_of_divergences(traced)))
