"""An isolated node has degree 0. Its Inf comes from counts alone and is let pass, until it does harm."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def normalise(edges):
    degree = edges.sum(1).float()
    scale = degree.pow(-0.5)  # origin
    return scale[:, None] * edges.float() * scale[None]  # related


def ring(n):
    forward = torch.eye(n, dtype=torch.bool).roll(1, 0)
    return forward | forward.T


layer = nn.Linear(5, 3)
opt = torch.optim.Adam(layer.parameters(), lr=0.01)
for step in range(4):
    edges = ring(8)
    if step == 2:
        edges[5, :] = False
        edges[:, 5] = False
    loss = F.cross_entropy(normalise(edges) @ layer(torch.randn(8, 5)), torch.arange(8) % 3)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
