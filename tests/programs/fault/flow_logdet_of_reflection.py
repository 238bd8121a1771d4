"""A normalising flow starts from a permutation whose determinant is -1, and logdet of that is NaN."""

import torch
from torch import nn

torch.manual_seed(0)


class Mixing(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(len(order))[order])

    def forward(self, x):
        return x @ self.weight, torch.logdet(self.weight)  # origin


layers = nn.ModuleList([Mixing([1, 2, 0]), Mixing([1, 0, 2])])
opt = torch.optim.Adam(layers.parameters(), lr=1e-2)
for step in range(3):
    z, volume = torch.randn(32, 3), 0
    for layer in layers:
        z, change = layer(z)
        volume = volume + change
    loss = 0.5 * z.square().sum(1).mean() - volume
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
