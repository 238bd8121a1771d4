"""Small training runs, healthy or with a planted fault, for any watcher. Nothing here imports tensorsan.

`HEALTHY[name](seed)` and `FAULTS[name].make(seed)` give a `Run`. `run.train(500)` trains it, and
`run.train(500, step=wrapped)` does so through a wrapper of `run.step`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import nn
from torch.nn import functional as F

WORDS, WIDTH, LENGTH = 96, 32, 16
BF16, FP16 = torch.bfloat16, torch.float16


@dataclass
class Run:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch: Callable
    """Takes the step's number, and gives a tuple of tensors whose first axis runs over the samples."""
    loss: Callable
    """Takes the tensors of a batch."""
    scaler: torch.amp.GradScaler | None = None
    schedule: torch.optim.lr_scheduler.LRScheduler | None = None
    clip: float | None = None
    loss_factor: float = 1.0
    changes: dict = field(default_factory=dict)
    """By step: a function of the run, which is called before that step."""
    on_clip: Callable = lambda norm: None
    steps: int = 0
    losses: list = field(default_factory=list)

    def step(self, *batch):
        self.optimizer.zero_grad()
        loss = self.loss(*batch)
        weighted = loss * self.loss_factor
        (self.scaler.scale(weighted) if self.scaler else weighted).backward()
        if self.clip:
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            self.on_clip(nn.utils.clip_grad_norm_(self.model.parameters(), self.clip))
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        return loss.detach()

    def train(self, steps, step=None):
        """Gives the losses so far. A step that gives None was skipped."""
        for _ in range(steps):
            if change := self.changes.get(self.steps):
                change(self)
            if (loss := (step or self.step)(*self.batch(self.steps))) is not None:
                self.losses.append(float(loss))
            if self.schedule:
                self.schedule.step()
            self.steps += 1
        return self.losses


# A language model.


@cache
def _sentences(seed, words):
    random = torch.Generator().manual_seed(seed)
    odds = (3 * torch.randn(len(words), len(words), generator=random)).softmax(1)
    rows = [torch.randint(len(words), (4096, 1), generator=random)]
    for _ in range(LENGTH):
        rows.append(torch.multinomial(odds[rows[-1][:, 0]], 1, generator=random))
    return torch.tensor(words)[torch.cat(rows, 1)], random.get_state()


class Text:
    """Sentences from a Markov chain over some of the words, so that there is something to learn."""

    def __init__(self, seed, words=range(WORDS - 16)):
        self.sentences, state = _sentences(seed, words)
        self.random = torch.Generator().set_state(state)

    def batch(self, size=8):
        chosen = self.sentences[torch.randint(len(self.sentences), (size,), generator=self.random)]
        return chosen[:, :-1], chosen[:, 1:]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class LanguageModel(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        for embedding in (self.words, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.words(tokens) + self.positions.weight)))


class LoRA(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.lora_A = nn.Linear(base.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.lora_B(self.lora_A(x))


def warm_up(steps, total=None):
    """From a rate of 0. With a total, a cosine then takes it back to 0."""

    def factor(step):
        if step < steps or total is None:
            return min(step / steps, 1)
        return (1 + math.cos(math.pi * min((step - steps) / (total - steps), 1))) / 2

    return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def language_model(
    seed=0,
    *,
    dtype=torch.float32,
    autocast=None,
    scaler=None,
    optimizer=torch.optim.AdamW,
    lr=2e-3,
    schedule=None,
    lora=False,
    new_data_at=None,
    layers=2,
    device="cpu",
    **run,
):
    """`scaler` is True or the options of a GradScaler."""
    torch.manual_seed(seed)
    model = LanguageModel(layers)
    if lora:
        model.requires_grad_(False)
        for block in model.blocks:
            block.qkv, block.up, block.down = LoRA(block.qkv), LoRA(block.up), LoRA(block.down)
    model.to(device, dtype)
    optimizer = optimizer([weight for weight in model.parameters() if weight.requires_grad], lr=lr)
    first, second = Text(seed), Text(seed + 1000, range(32, WORDS)) if new_data_at else None

    def batch(step):
        return tuple(each.to(device) for each in (second if second and step >= new_data_at else first).batch())

    def loss(tokens, targets):
        with torch.autocast(device, autocast, enabled=autocast is not None):
            logits = model(tokens)
        return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())

    scaler = torch.amp.GradScaler(device, **({} if scaler is True else scaler)) if scaler else None
    return Run(model, optimizer, batch, loss, scaler, schedule and schedule(optimizer), **run)


# Other kinds of training.


def sparse_embedding(seed=0, *, optimizer=torch.optim.SparseAdam, lr=2e-2, sparse=True, dtype=torch.float32):
    """A matrix factorisation, in which a batch touches few rows and some rows far more often than others."""
    torch.manual_seed(seed)
    random = torch.Generator().manual_seed(seed)
    model = nn.ModuleDict({name: nn.Embedding(2000, 8, sparse=sparse) for name in ("users", "films")}).to(dtype)
    tastes = torch.randn(2, 2000, 2, generator=random)

    def batch(step):
        users, films = (2000 * torch.rand(2, 64, generator=random) ** 4).long()
        return users, films, (tastes[0, users] * tastes[1, films]).sum(1)

    def loss(users, films, ratings):
        return F.mse_loss((model["users"](users) * model["films"](films)).sum(1).float(), ratings)

    return Run(model, optimizer(list(model.parameters()), lr=lr), batch, loss)


def ppo(seed=0):
    """A point that is steered to the origin. Each rollout serves 8 updates, and the loss hovers around 0."""
    torch.manual_seed(seed)
    random = torch.Generator().manual_seed(seed)

    def net(outputs):
        return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, outputs))

    model = nn.ModuleDict({"policy": net(4), "value": net(1)})
    moves, rollout = 0.15 * torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]]), []

    @torch.no_grad()
    def play():
        at, rows = torch.randn(16, 2, generator=random), []
        for _ in range(16):
            odds = model["policy"](at).log_softmax(1)
            action = torch.multinomial(odds.exp(), 1, generator=random)
            rows.append((at, action, odds.gather(1, action)[:, 0], -(at := at + moves[action[:, 0]]).norm(dim=1)))
        states, actions, old_odds, returns = map(torch.stack, zip(*rows, strict=True))
        for time in reversed(range(15)):
            returns[time] += 0.9 * returns[time + 1]
        advantages = returns - model["value"](states)[..., 0]
        return [each.flatten(0, 1) for each in (states, actions, old_odds, returns, advantages)]

    def batch(step):
        if step % 8 == 0 or not rollout:
            rollout[:] = play()
        chosen = torch.randperm(256, generator=random)[:64]
        return tuple(each[chosen] for each in rollout)

    def loss(states, actions, old_odds, returns, advantages):
        odds = model["policy"](states).log_softmax(1)
        ratio = (odds.gather(1, actions)[:, 0] - old_odds).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        entropy = -(odds.exp() * odds).sum(1).mean()
        return -gain + 0.5 * F.mse_loss(model["value"](states)[:, 0], returns) - 0.01 * entropy

    return Run(model, torch.optim.Adam(model.parameters(), 1e-3, eps=1e-5), batch, loss, clip=0.5)


def regression(
    seed=0, *, dtype=torch.float32, autocast=None, optimizer=torch.optim.Adam, lr=1e-2, outlier=None, dead=0, **run
):
    """`outlier` is a step and the size of its inputs. `dead` is the number of ReLUs, of 32, that never fire."""
    torch.manual_seed(seed)
    random = torch.Generator().manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)).to(dtype)
    nn.init.constant_(model[0].bias[:dead], -100)

    def batch(step):
        x = torch.randn(32, 8, generator=random)
        return x * (outlier[1] if outlier and outlier[0] == step else 1), x.sum(1, keepdim=True)

    def loss(x, y):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            prediction = model(x.to(dtype))
        return F.mse_loss(prediction.float(), y)

    return Run(model, optimizer(model.parameters(), lr=lr), batch, loss, **run)


HAS_MUON = hasattr(torch.optim, "Muon")
"""PyTorch 2.8 lacks it."""


def muon(weights, lr):
    return torch.optim.Muon([weight for weight in weights if weight.dim() == 2], lr)


def adamw_8bit(weights, lr):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(weights, lr, min_8bit_size=512)


HEALTHY = {
    "float32": partial(language_model, clip=1.0),
    "bfloat16 autocast": partial(language_model, autocast=BF16, clip=1.0),
    "float16 autocast with a scaler": partial(language_model, autocast=FP16, scaler={"growth_interval": 50}, clip=1.0),
    "pure bfloat16": partial(language_model, dtype=BF16),
    "LoRA": partial(language_model, lora=True, lr=5e-3),
    "warm-up": partial(language_model, schedule=warm_up(100, 500), clip=1.0),
    "change of data set": partial(language_model, new_data_at=250, clip=1.0),
    "sparse embedding": sparse_embedding,
    "PPO": ppo,
}


# Planted faults.


@dataclass
class Fault:
    cause: str
    make: Callable
    begins: int = 0


def set_rate(lr):
    def change(run):
        for group in run.optimizer.param_groups:
            group["lr"] = lr

    return change


def set_loss_factor(factor):
    return lambda run: setattr(run, "loss_factor", factor)


def load_broken_moments(change):
    """As a checkpoint does that was converted badly."""

    def load(run):
        saved = run.optimizer.state_dict()
        for state in saved["state"].values():
            state["exp_avg_sq"] = change(state["exp_avg_sq"])
        run.optimizer.load_state_dict(saved)

    return load


def _fault(cause, program, begins=0, **options):
    return Fault(cause, partial(program, **options), begins)


_lost = partial(_fault, "update_lost", language_model, dtype=BF16)
_flushed = partial(_fault, "gradient_underflow")
_underflow = partial(_fault, "moment_underflow", language_model, dtype=FP16, lr=1e-3)
_overflow = partial(_fault, "moment_overflow", regression)
_clipped = partial(_fault, "clip_overflow", regression, optimizer=torch.optim.SGD, clip=1.0)
_oversized = partial(_fault, "oversized_step", language_model)
_fused = partial(torch.optim.AdamW, fused=True)

FAULTS = {
    "bfloat16 AdamW at 1e-5": _lost(lr=1e-5),
    "bfloat16 AdamW at 5e-5": _lost(lr=5e-5),
    "bfloat16 fused AdamW": _lost(lr=1e-5, optimizer=_fused),
    "bfloat16 foreach AdamW": _lost(lr=1e-5, optimizer=partial(torch.optim.AdamW, foreach=True)),
    "bfloat16 SGD": _lost(lr=1e-3, optimizer=torch.optim.SGD),
    "bfloat16 SGD with momentum": _lost(lr=1e-4, optimizer=partial(torch.optim.SGD, momentum=0.9)),
    "bfloat16 Adafactor": _lost(lr=1e-4, optimizer=torch.optim.Adafactor),
    "bfloat16 RMSprop": _lost(lr=1e-6, optimizer=torch.optim.RMSprop),
    **({"bfloat16 Muon": _lost(lr=2e-5, optimizer=muon)} if HAS_MUON else {}),
    "bfloat16 8-bit AdamW": _lost(lr=1e-5, optimizer=adamw_8bit),
    "bfloat16 with a long warm-up": _lost(lr=1e-5, schedule=warm_up(500)),
    "bfloat16 after the rate is cut": _lost(begins=130, changes={130: set_rate(1e-5)}),
    "float16 SGD": _lost(dtype=FP16, lr=1e-4, optimizer=torch.optim.SGD),
    "float32 at 1e-10": _lost(dtype=torch.float32, lr=1e-10),
    "bfloat16 sparse embedding": _fault(
        "update_lost", sparse_embedding, dtype=BF16, optimizer=torch.optim.SGD, lr=1e-3
    ),
    "no scaler, loss times 1e-6": _flushed(language_model, autocast=FP16, loss_factor=1e-6),
    "no scaler, every gradient zero": _flushed(regression, autocast=FP16, loss_factor=1e-9),
    "no scaler, regression": _flushed(regression, autocast=FP16, loss_factor=1e-7),
    "no scaler, LoRA": _flushed(language_model, autocast=FP16, lora=True, loss_factor=1e-6),
    "no scaler, late": _flushed(language_model, 130, autocast=FP16, changes={130: set_loss_factor(1e-6)}),
    "a scale that is stuck": _flushed(
        language_model, autocast=FP16, scaler={"init_scale": 1e-6, "growth_interval": 10**6}
    ),
    "float16 AdamW with eps=1e-4": _underflow(optimizer=partial(torch.optim.AdamW, eps=1e-4)),
    "float16 foreach Adam with eps=1e-3": _underflow(optimizer=partial(torch.optim.Adam, eps=1e-3, foreach=True)),
    "float16 fused AdamW": _underflow(optimizer=_fused),
    "float16 RMSprop with eps=1e-4": _underflow(optimizer=partial(torch.optim.RMSprop, eps=1e-4), lr=1e-4),
    "outlier under Adam": _overflow(outlier=(0, 3e11)),
    "late outlier under fused Adam": _overflow(130, optimizer=_fused, outlier=(130, 3e11)),
    "late outlier under RMSprop": _overflow(130, optimizer=torch.optim.RMSprop, lr=1e-3, outlier=(130, 3e11)),
    "late outlier in bfloat16": _overflow(130, dtype=BF16, outlier=(130, 3e11)),
    "Inf in a loaded moment": _overflow(130, changes={130: load_broken_moments(lambda v: v + math.inf)}),
    "outlier under clipping": _clipped(outlier=(0, 3e10)),
    "late outlier under clipping": _clipped(130, outlier=(130, 3e10)),
    "late outlier under clipping in bfloat16": _clipped(130, dtype=BF16, outlier=(130, 3e10)),
    "float16 fused AdamW harms": _oversized(dtype=FP16, lr=1e-3, optimizer=_fused),
    "float16 AdamW with eps=1e-7": _oversized(dtype=FP16, lr=1e-3, optimizer=partial(torch.optim.AdamW, eps=1e-7)),
    "second moments lost at a resume": _oversized(130, changes={130: load_broken_moments(torch.zeros_like)}),
    "second moments saved in float16": _oversized(
        130, loss_factor=0.01, changes={130: load_broken_moments(lambda v: v.half().float())}
    ),
}
