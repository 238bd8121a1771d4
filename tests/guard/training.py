"""A small training run, with faults to plant in its batches."""

import linecache
import math

import pytest
import torch
from torch import nn

import tensorsan as ts

OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
    "adamw": lambda weights: torch.optim.AdamW(weights, foreach=True),
    "fused": lambda weights: torch.optim.AdamW(weights, fused=True),
}


class Run:
    def __init__(self, device="cpu", optimizer="adamw", dropout=0.0):
        torch.manual_seed(0)
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 1)
        self.model = nn.Sequential(*layers).to(device)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())

    def loss(self, batch):
        y = self.model(batch["x"]).float()
        ratio = y.square().mean() / batch["divisor"]  # forward
        root = (y.square() * batch["factor"]).sqrt().mean()  # backward
        return ratio + root

    def step(self, batch):
        loss = self.loss(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def guard(self, **options):
        return ts.guard(self.model, self.optimizer, **options)

    def state(self):
        tensors = [*self.model.state_dict().values()]
        tensors += [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return [tensor.cpu().numpy().tobytes() for tensor in tensors]


def batches(count, device="cpu", **faults):
    """`forward=2` plants that fault in batch 2. The others are `backward` and `input`."""
    generator = torch.Generator().manual_seed(1)
    made = [
        {"x": torch.randn(16, 4, generator=generator), "divisor": torch.ones(()), "factor": torch.ones(())}
        for _ in range(count)
    ]
    plants = {"forward": ("divisor", (), 0), "backward": ("factor", (), 0), "input": ("x", (3, 1), math.nan)}
    for fault, place in faults.items():
        name, index, value = plants[fault]
        made[place][name][index] = value
    return [{name: tensor.to(device) for name, tensor in batch.items()} for batch in made]


def failure(function, *args):
    with pytest.raises(ts.NumericsError) as caught:
        function(*args)
    assert ts.Report.from_json(caught.value.report.to_json()).to_json() == caught.value.report.to_json()
    return caught.value.report


def mark_of(finding):
    """The comment on the origin's line."""
    return linecache.getline(finding.origin.file, finding.origin.line).rpartition("# ")[2].strip()


def skipped(caplog):
    return [record.report for record in caplog.records if hasattr(record, "report")]
