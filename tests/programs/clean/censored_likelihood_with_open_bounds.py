"""Open intervals have infinite bounds, where the normal distribution function is exactly 0 or 1."""

import torch
from torch import nn

torch.manual_seed(0)
cuts = torch.tensor([float("-inf"), -1.0, 0.0, 1.0, float("inf")])
model = nn.Linear(5, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    x = torch.randn(32, 5)
    grade = torch.bucketize(x[:, 0].contiguous(), cuts[1:-1])
    centre = model(x).squeeze(-1)
    likelihood = torch.special.ndtr(cuts[grade + 1] - centre) - torch.special.ndtr(cuts[grade] - centre)
    loss = -likelihood.log().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
