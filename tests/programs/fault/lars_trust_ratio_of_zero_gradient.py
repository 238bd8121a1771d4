"""A hand-written optimizer divides by the gradient's norm, which is 0 behind an adapter that starts at zero."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Lars(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                trust = p.norm() / p.grad.norm()  # origin
                p.sub_(group["lr"] * trust * p.grad)  # related


down, up = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
nn.init.zeros_(up.weight)
opt = Lars([down.weight, up.weight], lr=0.01)
for step in range(3):
    x = torch.randn(16, 8)
    loss = F.mse_loss(x + up(down(x)), x.flip(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
