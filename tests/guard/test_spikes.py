"""Steps that are finite, and far outside their history."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tensorsan as ts
from guard.rough_programs import regression, separable
from guard.spiking import FORMS, Job, corrupt, guarded, raise_rate, state
from guard.training import failure, mark_of
from health.programs import warm_up
from tensorsan._analyses.spikes import Figures, SpikeDetector

both_forms = pytest.mark.parametrize("form", FORMS)


def only(events):
    (event,) = events
    assert event.kind == "spike" and ts.Report.from_json(event.report.to_json()) == event.report
    return event.report.findings[0]


def causes(events):
    return [(event.step, event.report.findings[0].cause) for event in events]


# The detector.


def spikes_in(values, figure="loss", first_step=0, skip=True):
    detector, found = SpikeDetector(), []
    for step, value in enumerate(values, first_step):
        figures, limit = Figures(**{figure: value}), getattr(detector.limits(), figure)
        spike = detector.judge(step, figures)
        assert spike == detector.judge(step, figures) and (spike is None or value > limit)
        detector.add(step, figures, spike, skipped=skip and spike is not None and not spike.persists)
        found += [spike] if spike else []
    return found


@pytest.mark.parametrize("figure", Figures._fields)
def test_one_spike_does_not_hide_the_next(figure):
    values = [1.0] * 40 + [1e9] + [1.0] * 10 + [50.0]
    assert [(each.step, each.figure) for each in spikes_in(values, figure, skip=False)] == [(40, figure), (51, figure)]


@pytest.mark.parametrize(
    "values",
    [
        [1.0] * 7 + [1e9],
        [0.0] * 100 + [5.0],
        [0.01 * math.sin(step) for step in range(100)] + [-1e9],
        [2 * 0.97**step for step in range(1000)] + [5.0],
        [1.02**step for step in range(1000)],
        [1.0] * 50 + [math.inf, math.nan, None, 1.0],
    ],
    ids=["too early", "first reward", "falls", "hard batch", "drift", "not finite"],
)
def test_what_is_no_spike(values):
    assert not spikes_in(values)


def test_a_resumed_run_may_meet_a_hard_batch():
    assert [each.value for each in spikes_in([1e-5] * 100 + [3.0, 1e4], first_step=5000)] == [1e4]


def test_a_corrupt_batch_that_came_too_early_is_forgotten():
    assert [each.step for each in spikes_in([1.0, 1e9] + [1.0] * 300 + [1e4])] == [302]


@pytest.mark.parametrize(
    ("later", "skips"),
    [([1e4] * 100, 4), ([1e4, 1.0] * 100, 7), (([30.0] + [1.0] * 49) * 10, 4), (([1e4] + [1.0] * 49) * 10, 10)],
    ids=["new data", "mixed in", "a rare class", "corrupt now and then"],
)
def test_a_change_is_accepted(later, skips):
    assert sum(not each.persists for each in spikes_in([1.0] * 50 + later)) == skips


def test_spikes_that_keep_coming_are_seldom_news():
    found = spikes_in([1.0] * 50 + ([1e6] + [1.0] * 9) * 500, skip=False)
    assert len(found) == 500 and found[0].is_news and sum(each.is_news for each in found) <= 10


# One bad batch.


@both_forms
@pytest.mark.parametrize("options", [{"optimizer": "sgd"}, {"optimizer": "fused", "clip": True}, {"scaled": True}])
def test_a_corrupt_label_is_skipped(form, options):
    job = Job({12: corrupt("y", 1e3)}, **options)
    finding = only(job.guarded(15, form))
    assert (finding.cause, finding.origin.step, finding.evidence) == ("bad_batch", 12, "rows 3, 17 of 32")
    assert "enters at the loss" in finding.explanation and mark_of(finding) == "model"
    assert finding.origin.tensor == ("batches[0][1]" if form == "decorator" else None)
    kept = state(job.model, job.update)
    plain = Job(**options).train(15, without={12})
    assert kept == state(plain.model, plain.update)


@both_forms
@pytest.mark.parametrize("own_loss", [False, True])
def test_a_corrupt_input_is_named_with_its_micro_batch(form, own_loss, tmp_path):
    job = Job({12: corrupt("x", 1e4, rows=[5], micro_batch=1)}, micro_batches=3, own_loss=own_loss)
    finding = only(job.guarded(14, form, dump=tmp_path))
    assert (finding.origin.tensor, finding.origin.module) == ("x", "first")
    assert finding.evidence == "row 5 of 32, in micro-batch 1 of 3"
    batch = torch.load(tmp_path / "step-000012" / "batch.pt", weights_only=True)
    assert sum(tensor.abs().max() > 1e3 for tensor in batch.values()) == 1


class Lookup(nn.Module):
    """Its inputs are all indices. One of them has a huge embedding, and one a huge target."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 4), nn.Linear(4, 1)
        self.words.weight.data[9] *= 1e4
        self.register_buffer("targets", torch.tensor([1.0, -1.0, 1e4]))

    def forward(self, words, labels):
        return F.mse_loss(self.head(self.words(words))[:, 0], self.targets[labels])


@pytest.mark.parametrize(("argument", "index", "layer"), [(0, 9, "words"), (1, 2, None)])
def test_rows_are_found_among_indices(argument, index, layer):
    model = Lookup()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(*batch):
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()

    def train(step):
        for number in range(11):
            batch = torch.randint(9, (100,)), torch.randint(2, (100,))
            batch[argument][41] = index if number == 10 else 0
            step(*batch)

    finding = only(guarded(model, optimizer, step, train, "loop"))
    assert (finding.cause, finding.evidence, finding.origin.module) == ("bad_batch", "row 41 of 100", layer)
    assert "the last healthy batch has a loss of" in finding.explanation


class Steep(nn.Module):
    """It passes its input on, and multiplies the gradient by `factor`."""

    factor = 1.0

    def forward(self, x):
        return x.detach() + self.factor * (x - x.detach())


@pytest.mark.parametrize("clip", [False, True])
def test_an_excess_that_begins_in_backward(clip):
    job = Job({12: lambda job, _: setattr(job.model.middle, "factor", 1e5)}, middle=Steep, clip=clip)
    finding = only(job.guarded(13))
    assert finding.symptom.what == ("A spike in the gradients' norm" if clip else "A spike in the largest gradient")
    assert (finding.cause, finding.origin.module) == ("bad_batch", "first")


@both_forms
def test_a_warning_and_its_replays_change_nothing(form, caplog):
    def middle():
        return nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.2))

    make = partial(Job, {12: corrupt("y", 1e3)}, middle=middle, own_loss=True, clip=True)
    job = make()
    assert only(job.guarded(15, form, on_fault="raise")).cause == "bad_batch" and "Step 12 goes on" in caplog.text
    kept, plain = state(job.model, job.update), make().train(15)
    assert kept == state(plain.model, plain.update)


class Once(nn.Module):
    def forward(self, x):
        if not torch.is_grad_enabled():
            raise RuntimeError("only for training")
        return x


def test_a_replay_that_raises_leaves_the_history():
    finding = only(Job({12: corrupt("y", 1e3)}, middle=Once).guarded(13))
    assert (finding.cause, finding.evidence) == ("bad_batch", "rows 3, 17 of 32")
    assert "RuntimeError: only for training" in finding.uncertain


@both_forms
def test_spikes_can_be_turned_off(form):
    assert not Job({12: corrupt("y", 1e3)}).guarded(14, form, spikes=False)


# What skipping would not cure.


@both_forms
@pytest.mark.parametrize("own_loss", [False, True])
def test_a_rate_that_is_too_high_is_not_skipped(form, own_loss):
    events = Job({12: raise_rate(3000)}, own_loss=own_loss).guarded(20, form)
    assert causes(events)[0] == (13, "divergence") and len(events) <= 2
    assert not events[-1].figures["skipped_steps"]
    assert "the last healthy batch" in events[0].report.findings[0].explanation


@both_forms
def test_new_data_loses_four_batches(form):
    def other_units(job, batches):
        batches[0][1] *= 1000

    events = Job(dict.fromkeys(range(12, 30), other_units)).guarded(30, form)
    assert causes(events) == [*((step, "bad_batch") for step in range(12, 16)), (16, "changed_data")]
    assert events[-1].figures["skipped_steps"] == 4


def test_a_sum_over_a_larger_batch_is_not_skipped():
    run = regression(0, size=lambda step: 4096 if step == 12 else 8, reduction="sum")
    events = guarded(run.model, run.optimizer, run.step, partial(run.train, 14), "loop")
    assert causes(events) == [(12, "changed_data")] and not events[0].figures["skipped_steps"]


def test_hard_samples_after_convergence_pass():
    run = separable(0, hard=0.01)
    assert not guarded(run.model, run.optimizer, run.step, partial(run.train, 130), "loop")
    assert max(run.losses[100:]) > 100 * max(run.losses[90:100])


# The overflow that follows.


def traced(train):
    with ts.trace():
        train()


def test_trace_and_guard_blame_the_same_batch():
    make = partial(Job, {12: corrupt("y", 1e4)}, optimizer="sgd", middle=partial(nn.LayerNorm, 16))
    reports = [failure(traced, partial(make().train, 20))]
    reports += [failure(partial(make().guarded, 20, form, on_fault="raise")) for form in FORMS]
    for report in reports:
        finding = report.findings[0]
        assert finding.cause == "bad_batch" and "the batch of step 12" in finding.fix
        assert [step for step, _ in finding.growth[:3]] == [11, 12, 13]
        assert finding.growth[1][1] == pytest.approx(reports[0].findings[0].growth[1][1])


@pytest.mark.parametrize("seed", [0, 5])
def test_a_sudden_divergence_is_no_bad_batch(seed):
    """At the edge of stability the loss is level, and then leaps in one step."""
    run = regression(seed, optimizer=torch.optim.SGD, lr=0.5, size=lambda step: 2)
    run.schedule = warm_up(60)(run.optimizer)
    assert failure(traced, partial(run.train, 90)).findings[0].cause == "divergence"
