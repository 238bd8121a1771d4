"""E[x^2] - E[x]^2 of a large, nearly constant feature cancels to a negative number, and has no square root."""

import torch
from torch import nn

torch.manual_seed(0)


class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("spread", torch.ones(32))

    def forward(self, x):
        variance = x.square().mean(0) - x.mean(0).square()
        deviation = variance.sqrt()  # origin
        self.spread.lerp_(deviation, 0.1)
        return x - x.mean(0)


model = nn.Sequential(Normaliser(), nn.Linear(32, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(3):
    x = 10_000 + 0.01 * torch.randn(50, 32)
    loss = model(x).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
