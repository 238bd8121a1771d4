"""The hand-written backward overflows exp for large activations and computes Inf/Inf, while the forward pass is
stable.

After AlexeyAB/darknet#3994.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class LeanMish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.tanh(F.softplus(x))

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        t = torch.tanh(F.softplus(x))
        e = torch.exp(x)  # origin
        gate = e / (1 + e)  # related
        return grad * (t + x * gate * (1 - t * t))


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(5, 32)
        self.norm = nn.LayerNorm(32)
        self.fc2 = nn.Linear(32, 1)

    def forward(self, x):
        h = self.fc1(x)
        h = LeanMish.apply(h)  # origin
        return self.fc2(self.norm(h)).squeeze(-1)


model = Regressor()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(12):
    x = torch.randn(32, 5) * (1 + step**2)
    loss = F.mse_loss(model(x), x[:, 0].sign())
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
