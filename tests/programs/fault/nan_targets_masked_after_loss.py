"""The intended NaN targets are masked only after the elementwise loss, so the printed loss is finite but its
derivative computes 0*NaN and the weights die.

After pytorch/pytorch#121416.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(128, 10)
y = x @ torch.randn(10, 3)
y[torch.rand(128, 3) < 0.2] = float("nan")  # related

model = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 3))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(5):
    pred = model(x)
    per_task = F.mse_loss(pred, y, reduction="none")  # origin
    loss = per_task.nansum() / (~y.isnan()).sum()  # related
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
print("output bias", model[2].bias.tolist())
