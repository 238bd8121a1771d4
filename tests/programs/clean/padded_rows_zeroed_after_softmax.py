"""Fully masked rows are NaN after softmax and in its derivative, and `masked_fill` removes both."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
project = nn.Linear(8, 24)
opt = torch.optim.AdamW(project.parameters(), lr=0.01)
real = torch.arange(5) < torch.tensor([[5], [2], [0]])
hidden = ~(real[:, :, None] & real[:, None, :])
for step in range(4):
    x = torch.randn(3, 5, 8)
    q, k, v = project(x).chunk(3, dim=-1)
    weights = (q @ k.transpose(1, 2)).masked_fill(hidden, float("-inf")).softmax(-1).masked_fill(hidden, 0)
    loss = F.mse_loss((weights @ v)[real], x[real])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
