"""The cosine is held to acos's domain, but a perfect prediction lands on its edge, where the slope is infinite."""

import torch
from torch import nn

torch.manual_seed(0)


def geodesic(predicted, target):
    cosine = ((predicted.transpose(1, 2) @ target).diagonal(dim1=1, dim2=2).sum(-1) - 1) / 2
    return torch.acos(torch.where(cosine.abs() <= 1, cosine, cosine.sign()))  # origin


def about_z(angle):
    c, s, zero, one = angle.cos(), angle.sin(), torch.zeros_like(angle), torch.ones_like(angle)
    return torch.stack([c, -s, zero, s, c, zero, zero, zero, one], dim=-1).view(-1, 3, 3)


head = nn.Linear(6, 1)
nn.init.zeros_(head.weight)
nn.init.zeros_(head.bias)
opt = torch.optim.SGD(head.parameters(), lr=0.1)
worst = torch.tensor(float("-inf"))  # decoy
for step in range(4):
    features, angles = torch.randn(8, 6), torch.rand(8) + 0.2
    angles[3] = 0.0
    errors = geodesic(about_z(head(features).squeeze(-1)), about_z(angles))
    worst = torch.maximum(worst, errors.detach().max())
    opt.zero_grad()
    errors.mean().backward()
    opt.step()
    print(step, errors.mean().item(), worst.item())
