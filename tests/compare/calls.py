"""Small models for `ts.compare`, and what its reports must say."""

import linecache

import torch
import torch.nn.functional as F
from torch import nn


def source_of(report, cause):
    assert [finding.cause for finding in report.findings] == [cause], str(report)
    origin = report.findings[0].origin
    return linecache.getline(origin.file, origin.line)


def refusal(report):
    assert report.verdict == "incomplete" and "only rounding" not in str(report), str(report)
    return report.unchecked[0].why


def assert_clean(report):
    assert report.verdict == "clean", str(report)


def mlp(device):
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 16)).to(device)


class Attention(nn.Module):
    def __init__(self, fused, groups=4):
        super().__init__()
        self.fused, self.groups, self.scale = fused, groups, 0.25
        self.q, self.kv, self.out = nn.Linear(64, 64), nn.Linear(64, 32 * groups), nn.Linear(64, 64)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (-1, 16)).transpose(1, 2) for t in (self.q(x), *self.kv(x).chunk(2, -1)))
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale, enable_gqa=True)
        else:
            k, v = (t.repeat_interleave(4 // self.groups, 1) for t in (k, v))
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
            mixed = (q @ k.mT * self.scale).masked_fill(future, -torch.inf).softmax(-1) @ v
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def training(model, steps=2, make=lambda weights: torch.optim.AdamW(weights, lr=1e-2), autocast=None):
    optimizer = make(model.parameters())

    def train(x):
        for _ in range(steps):
            with torch.autocast(x.device.type, autocast or torch.bfloat16, enabled=bool(autocast)):
                loss = model(x.to(next(model.parameters()).dtype)).float().square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return train
