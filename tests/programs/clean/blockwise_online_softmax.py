"""Attention a block at a time: the running maximum starts at -Inf, and exp(-Inf) rescales the empty sums to 0."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def attend(q, k, v):
    peak = torch.full((len(q), 1), float("-inf"))
    total, mixed = torch.zeros(len(q), 1), torch.zeros_like(q)
    for block in torch.arange(len(k)).split(4):
        scores = (q @ k[block].T).masked_fill(block > torch.arange(len(q))[:, None], float("-inf"))
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True).detach())
        rescale, weights = (peak - new_peak).exp(), (scores - new_peak).exp()
        total = total * rescale + weights.sum(-1, keepdim=True)
        mixed = mixed * rescale + weights @ v[block]
        peak = new_peak
    return mixed / total


project = nn.Linear(8, 24)
opt = torch.optim.SGD(project.parameters(), lr=0.1)
for step in range(3):
    x = torch.randn(12, 8)
    loss = F.mse_loss(attend(*project(x).chunk(3, dim=-1)), x)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
