"""`express.run` repeats `Recorder.run` for speed, so the two must give the same tape."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorsan as ts
from tensorsan._frontends.torch import express
from tensorsan._frontends.torch.pending import Pending
from tensorsan._frontends.torch.recorder import Recorder


def program():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.5))
    frozen = nn.Parameter(torch.ones(4, 4).tril(), requires_grad=False)
    optimizer = torch.optim.AdamW(model.parameters())
    for divisor in 1.0, 0.0:
        x = model(torch.arange(4))
        scores = (x @ x.T + frozen.log()).softmax(-1).masked_fill(x[:, :4] > 9, -math.inf)
        wide = torch.cat([x, x.half().float().mul_(2)], 1)[:, ::2].clone()
        torch.complex(x, x).conj().mul(2).abs().max(0)
        torch.addmm(x, scores, wide, beta=0).add(x, alpha=2).bfloat16().to_sparse().neg()
        (F.cross_entropy(scores, torch.arange(4)) / divisor + wide.pow(2).sum() + x[:0].sum()).backward()
        optimizer.step()


def described(value):
    return value.format, tuple(value.shape), value.basis, value.kinds, value.bad


def tape_of(monkeypatch):
    tape, emit = [], Pending.emit

    def note(self, op):
        emit(self, op)
        values = list(map(described, op.inputs)), list(map(described, op.outputs))
        facts = op.rule, op.place.line, op.when, tuple(op.scalars), op.basis, op.learned
        tape.append((op.name, *facts, *values))

    with monkeypatch.context() as patch:
        patch.setattr(Pending, "emit", note)
        with ts.trace(on_fault="record") as trace:
            program()
    assert [finding.cause for finding in trace.report.findings] == ["division_by_zero"] and not trace.report.unchecked
    return tape


@pytest.mark.parametrize("device", ["late"], indirect=True)
def test_both_ways_give_the_same_tape(device, monkeypatch):
    declined, run = [], express.run

    def counted(*args):
        result = run(*args)
        declined.append(result is express.DECLINED)
        return result

    monkeypatch.setattr(express, "run", counted)
    quick = tape_of(monkeypatch)
    assert 0 < sum(declined) < len(declined) - 50
    monkeypatch.setattr(Recorder, "may_express", lambda self: False)
    assert tape_of(monkeypatch) == quick
