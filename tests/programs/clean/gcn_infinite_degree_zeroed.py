"""The usual graph normalisation: take weighted degrees to the power -1/2, then overwrite the isolated nodes' Inf."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
source, target = torch.tensor([[0, 1, 1, 2, 4, 0], [1, 0, 2, 1, 0, 4]])
strength = torch.rand(6) + 0.5
degree = torch.zeros(6).index_add_(0, target, strength)
scale = degree.pow(-0.5)
scale[scale == float("inf")] = 0
layer = nn.Linear(5, 3)
opt = torch.optim.Adam(layer.parameters(), lr=0.05)
features = torch.randn(6, 5)
for step in range(4):
    messages = layer(features)[source] * (scale[source] * strength * scale[target])[:, None]
    loss = F.cross_entropy(torch.zeros(6, 3).index_add(0, target, messages), torch.arange(6) % 3)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
print(scale.tolist())
