"""L-BFGS calls the closure again within one step, at a point where the unconstrained variance is negative."""

import torch
from torch import nn

torch.manual_seed(0)
samples = 0.05 * torch.randn(200)
raw = nn.Parameter(torch.tensor(0.2))
opt = torch.optim.LBFGS([raw], max_iter=3)


def closure():
    opt.zero_grad()
    variance = raw
    normaliser = variance.log()  # origin
    loss = 0.5 * (normaliser + samples**2 / variance).mean()
    loss.backward()
    return loss


print("loss", opt.step(closure).item(), "parameter", raw.item())
