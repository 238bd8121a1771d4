"""Pooling by maximum starts from -Inf and pads with it. Groups that nothing fell into are set to 0 afterwards."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encode, head = nn.Linear(3, 8), nn.Linear(8, 1)
opt = torch.optim.SGD([*encode.parameters(), *head.parameters()], lr=0.05)
edges = torch.tensor([float("-inf"), -1.0, 0.0, 1.0, 50.0, 60.0, float("inf")])
for step in range(4):
    points = torch.randn(20, 3)
    group = (torch.bucketize(points[:, 0].contiguous(), edges) - 1)[:, None].expand(20, 8)
    pooled = torch.full((6, 8), float("-inf")).scatter_reduce(0, group, encode(points), "amax")
    pooled = pooled.masked_fill(pooled.isneginf(), 0)
    smoothed = F.max_pool1d(F.pad(pooled, (1, 1), value=float("-inf")), 3, stride=1)
    loss = head(smoothed).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
