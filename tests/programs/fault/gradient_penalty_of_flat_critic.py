"""The critic is flat at one sample, so the norm of its slope is 0, and the second derivative pass divides by it."""

import torch
from torch import nn

torch.manual_seed(0)
critic = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
with torch.no_grad():
    critic[0].weight.abs_()
opt = torch.optim.Adam(critic.parameters(), lr=1e-4)
for step in range(3):
    x = torch.rand(8, 4) + 1
    if step == 1:
        x[5] = -10.0
    x.requires_grad_()
    score = critic(x)
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    length = slope.square().sum(1).sqrt()  # origin
    loss = score.mean() + 10 * (length - 1).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
