"""A small regression in which spikes are planted, and a way to train under either form of the guard."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import tensorsan as ts

FORMS = "decorator", "loop"
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=1e-2),
    "adam": partial(torch.optim.Adam, lr=3e-3),
    "fused": partial(torch.optim.AdamW, lr=3e-3, fused=True),
}
ROWS = 32


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(8, 16), middle, nn.Linear(16, 1)

    def forward(self, x, y=None):
        prediction = self.last(self.middle(self.first(x)).relu())
        return prediction if y is None else {"loss": F.mse_loss(prediction.float(), y), "prediction": prediction}


@dataclass
class Job:
    """`plants` has, by step, a function of the job and that step's micro-batches."""

    plants: dict = field(default_factory=dict)
    seed: int = 0
    optimizer: str = "adam"
    clip: bool = False
    own_loss: bool = False
    micro_batches: int = 1
    scaled: bool = False
    middle: type = nn.Identity

    def __post_init__(self):
        torch.manual_seed(self.seed)
        self.random = torch.Generator().manual_seed(self.seed)
        self.model = Net(self.middle())
        self.update = OPTIMIZERS[self.optimizer](self.model.parameters())
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=self.scaled)

    def step(self, batches):
        for x, y in batches:
            loss = self.model(x, y)["loss"] if self.own_loss else F.mse_loss(self.model(x), y)  # model
            self.scaler.scale(loss / len(batches)).backward()
        if self.clip:
            self.scaler.unscale_(self.update)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.update)
        self.scaler.update()
        self.update.zero_grad()

    def take_step(self, number, step):
        inputs = torch.randn(self.micro_batches, ROWS, 8, generator=self.random)
        batches = [[x.clone(), x.sum(1, keepdim=True)] for x in inputs]
        if number in self.plants:
            self.plants[number](self, batches)
        step(batches)

    def train(self, steps, step=None, without=()):
        for number in range(steps):
            self.take_step(number, (lambda batches: None) if number in without else step or self.step)
        return self

    def guarded(self, steps, form="decorator", **options):
        return guarded(self.model, self.update, self.step, partial(self.train, steps), form, **options)


def guarded(model, optimizer, step, train, form, on_fault="skip", events=None, **options):
    """Call `train` with the step to take. Gives the events that have a finding or a warning."""
    events = [] if events is None else events
    guard = ts.guard(model, optimizer, on_fault=on_fault, callback=events.append, **options)
    if form == "decorator":
        train(guard(step))
    else:
        with guard:
            train(step)
    return [event for event in events if event.report]


def state(model, optimizer):
    tensors = [*model.state_dict().values(), *(each for kept in optimizer.state.values() for each in kept.values())]
    return [torch.as_tensor(each).double().numpy().tobytes() for each in tensors if each is not None]


def corrupt(what, times, rows=(3, 17), micro_batch=0):
    """Some rows of "x" or "y" get values that are about `times` as large as usual."""

    def plant(job, batches):
        tensor = batches[micro_batch]["xy".index(what)]
        tensor[list(rows)] = times * tensor.std() * tensor[list(rows)].sign()

    return plant


def raise_rate(times):
    def plant(job, batches):
        job.update.param_groups[0]["lr"] *= times

    return plant
