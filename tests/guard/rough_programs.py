"""Healthy training runs whose loss or gradients are rough by nature. None of their steps may be taken for a spike."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from health.programs import Run, language_model


def mlp(inputs, outputs, width=32, activation=nn.ReLU):
    return nn.Sequential(
        nn.Linear(inputs, width), activation(), nn.Linear(width, width), activation(), nn.Linear(width, outputs)
    )


def seeded(seed):
    """The data has its own generator, so that a replay cannot shift it."""
    torch.manual_seed(seed)
    random = torch.Generator().manual_seed(seed)
    return partial(torch.randn, generator=random), partial(torch.rand, generator=random)


def regression(seed, noise=None, size=lambda step: 32, optimizer=Adam, lr=3e-3, reduction="mean", **run):
    randn, _ = seeded(seed)
    model = mlp(8, 1)

    def batch(step):
        x = randn(size(step), 8)
        return x, x[:, :4].sum(1, keepdim=True) + (noise(randn, len(x)) if noise else 0.1 * randn(len(x), 1))

    def loss(x, y):
        return F.mse_loss(model(x), y, reduction=reduction)

    return Run(model, optimizer(model.parameters(), lr), batch, loss, **run)


def student(freedom):
    return lambda randn, rows: randn(rows, 1) / randn(rows, freedom).square().mean(1, keepdim=True).sqrt()


def separable(seed, hard=0.0, new_task_at=None, optimizer=Adam, lr=1e-2, size=16, **run):
    """The loss falls to nearly 0. A share `hard` of the samples lies halfway to another class."""
    randn, rand = seeded(seed)
    model, centres = mlp(8, 4), 2 * randn(2, 4, 8)

    def batch(step):
        own = centres[int(new_task_at is not None and step >= new_task_at)]
        labels = (4 * rand(size)).long()
        between = 0.6 * (rand(size, 1) < hard * (step > 100))
        return torch.lerp(own[labels], own[(labels + 1) % 4], between) + 0.3 * randn(size, 8), labels

    return Run(model, optimizer(model.parameters(), lr), batch, lambda x, y: F.cross_entropy(model(x), y), **run)


def rare_class(seed):
    """One sample in 500 is positive, and weighs 100 times as much."""
    randn, rand = seeded(seed)
    model = mlp(8, 1)

    def batch(step):
        labels = (rand(16, 1) < 0.002).float()
        return randn(16, 8) + labels, labels

    def loss(x, y):
        return F.binary_cross_entropy_with_logits(model(x), y, pos_weight=torch.tensor(100.0))

    return Run(model, Adam(model.parameters(), 1e-3), batch, loss)


def likelihood(seed):
    """A Gaussian's learnt variance takes the loss below zero, and the gradients grow as it shrinks."""
    randn, _ = seeded(seed)
    model = mlp(4, 2, activation=nn.Tanh)

    def batch(step):
        x = randn(32, 4)
        return x, x[:, 0].sin() + 0.02 * randn(32)

    def loss(x, y):
        mean, log_deviation = model(x).unbind(1)
        return (((y - mean) / log_deviation.exp()).square() / 2 + log_deviation).mean()

    return Run(model, Adam(model.parameters(), 3e-3), batch, loss)


def reinforce(seed, arms=10):
    """A bandit with a reward in one state of 30, and no baseline: most steps have no gradient at all."""
    randn, rand = seeded(seed)
    model = mlp(4, arms, activation=nn.Tanh)

    @torch.no_grad()
    def batch(step):
        states = randn(16, 4)
        actions = (model(states) - (-rand(16, arms).log()).log()).argmax(1, keepdim=True)
        return states, actions, ((actions[:, 0] == 3) & (states[:, 0] > 1.8)).float()

    def loss(states, actions, rewards):
        return -(model(states).log_softmax(1).gather(1, actions)[:, 0] * rewards).mean()

    return Run(model, Adam(model.parameters(), 3e-3), batch, loss)


def recurrent(seed):
    """Lengths vary, and the gradient is clipped since it explodes now and then."""
    randn, rand = seeded(seed)
    model = nn.ModuleDict({"rnn": nn.RNN(1, 16, batch_first=True), "head": nn.Linear(16, 1)})

    def batch(step):
        x = randn(8, int(2 + 14 * rand(())), 1)
        return x, x.sum(1)

    def loss(x, y):
        return F.mse_loss(model["head"](model["rnn"](x)[0][:, -1]), y)

    return Run(model, Adam(model.parameters(), 1e-2), batch, loss, clip=1.0)


def saddle(seed):
    """Small initial weights: the gradient grows by orders of magnitude while the loss stays level."""
    run = regression(seed, lr=1e-3)
    for name, weight in run.model.named_parameters():
        weight.data *= 0.0 if "bias" in name else 0.01
    return run


def restarts(optimizer):
    return lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100)


TUNED_ON = {
    "Student's t with 3 degrees": partial(regression, noise=student(3)),
    "log-normal noise": partial(regression, noise=lambda randn, rows: randn(rows, 1).exp(), clip=1.0),
    "batches of one": partial(regression, size=lambda step: 1),
    "a last batch of one": partial(regression, size=lambda step: 1 if step % 150 == 149 else 128),
    "a summed loss": partial(regression, size=lambda step: 4 if step % 70 < 69 else 64, reduction="sum"),
    "converged, then hard samples": partial(separable, hard=0.001),
    "converged under SGD": partial(separable, hard=0.001, optimizer=partial(SGD, momentum=0.9), lr=0.03),
    "converged, then a new task": partial(separable, new_task_at=300, optimizer=AdamW, lr=3e-3, clip=1.0),
    "a rare class": rare_class,
    "a negative likelihood": likelihood,
    "rare rewards": reinforce,
    "a recurrent net": recurrent,
    "a saddle": saddle,
    "restarts": partial(language_model, schedule=restarts, lr=1e-2, layers=1),
}


# No threshold was chosen by those that follow.


def convolutional(seed):
    randn, rand = seeded(seed)
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(64, 5)
    model, patterns = nn.Sequential(*layers), randn(5, 1, 6, 6)

    def batch(step):
        labels = (5 * rand(8)).long()
        return patterns[labels] + randn(8, 1, 6, 6), labels

    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=1000)
    return Run(model, optimizer, batch, lambda x, y: F.cross_entropy(model(x), y), schedule=schedule)


def autoencoder(seed):
    """Variational, and the weight of its divergence is switched on late."""
    randn, _ = seeded(seed)
    model, mixing = nn.ModuleDict({"encoder": mlp(8, 4), "decoder": mlp(2, 8)}), randn(2, 8)

    def batch(step):
        return randn(16, 2) @ mixing, randn(16, 2), torch.full((16,), float(step >= 200))

    def loss(x, noise, weight):
        mean, log_variance = model["encoder"](x).chunk(2, 1)
        error = (model["decoder"](mean + noise * (log_variance / 2).exp()) - x).square().sum(1)
        return (error + weight * (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2).mean()

    return Run(model, Adam(model.parameters(), 3e-3), batch, loss)


def diffusion(seed):
    """Each batch has one level of noise, and its loss is weighted by the signal-to-noise ratio, up to 100."""
    randn, _ = seeded(seed)
    model = mlp(3, 2, activation=nn.SiLU)

    def batch(step):
        clean, level = randn(16, 2).sign(), (1.2 * randn(()) - 1).exp().expand(16, 1)
        return torch.cat([(clean + level * randn(16, 2)) / (1 + level**2).sqrt(), level.log()], 1), clean, level

    def loss(x, clean, level):
        return ((model(x) - clean).square() * (level**-2).clamp(max=100)).mean()

    return Run(model, AdamW(model.parameters(), 2e-3), batch, loss, clip=1.0)


def q_learning(seed):
    """The targets come from a copy of the model that is renewed every 50 steps, so they rise in jumps."""
    randn, rand = seeded(seed)
    model, target = mlp(2, 3), mlp(2, 3)

    @torch.no_grad()
    def batch(step):
        if step % 50 == 0:
            target.load_state_dict(model.state_dict())
        states, actions = randn(32, 2), (3 * rand(32, 1)).long()
        after = 0.9 * states + 0.3 * (actions - 1)
        return states, actions, (after[:, 0] > 1).float() + 0.99 * target(after).amax(1)

    def loss(states, actions, values):
        return F.mse_loss(model(states).gather(1, actions)[:, 0], values)

    return Run(model, Adam(model.parameters(), 3e-3), batch, loss)


def contrastive(seed):
    randn, _ = seeded(seed)
    model = mlp(8, 8)

    def batch(step):
        x = randn(16, 8)
        return x + 0.1 * randn(16, 8), x + 0.1 * randn(16, 8)

    def loss(one, other):
        return F.cross_entropy(F.normalize(model(one)) @ F.normalize(model(other)).T / 0.05, torch.arange(16))

    return Run(model, Adam(model.parameters(), 3e-3), batch, loss)


def counts(seed):
    randn, rand = seeded(seed)
    model = mlp(4, 1)

    def batch(step):
        x = randn(16, 4)
        return x, (-rand(16, 1).log() * (1.5 * x[:, :1]).exp()).floor()

    return Run(model, Adam(model.parameters(), 3e-3), batch, lambda x, y: F.poisson_nll_loss(model(x), y))


def curriculum(seed):
    """The inputs, and with them the targets, double every 100 steps."""
    run = regression(seed)
    plain = run.batch
    run.batch = lambda step: tuple(each * 2 ** (step // 100) for each in plain(step))
    return run


HELD_OUT = {
    "a convolutional net": convolutional,
    "a variational autoencoder": autoencoder,
    "diffusion": diffusion,
    "Q-learning": q_learning,
    "a contrastive loss": contrastive,
    "Poisson counts": counts,
    "a curriculum": curriculum,
    "Student's t with 2 degrees": partial(regression, noise=student(2)),
    "a language model under SGD": partial(language_model, optimizer=SGD, lr=0.5, layers=1, new_data_at=300),
}
