"""Inf is the starting value of a best-loss tensor (read with .item() and printed once) and of min/max range buffers;
all are replaced by finite values.

After Lightning-AI/pytorch-lightning#1815.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class RangeTracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("low", torch.tensor(float("inf")))
        self.register_buffer("high", torch.tensor(float("-inf")))

    def forward(self, x):
        self.low.copy_(torch.minimum(self.low, x.detach().min()))
        self.high.copy_(torch.maximum(self.high, x.detach().max()))
        return x


model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), RangeTracker(), nn.Linear(16, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
x, x_val = torch.randn(64, 8), torch.randn(32, 8)
best = torch.tensor(torch.inf)
for epoch in range(5):
    loss = F.mse_loss(model(x), x.sum(1, keepdim=True))
    opt.zero_grad()
    loss.backward()
    opt.step()
    with torch.no_grad():
        val = F.mse_loss(model(x_val), x_val.sum(1, keepdim=True))
    if best - val > 1e-4:
        print(f"epoch {epoch}: val loss improved from {best.item():.4f} to {val.item():.4f}")
        best = val
print("activation range", model[2].low.item(), model[2].high.item())
