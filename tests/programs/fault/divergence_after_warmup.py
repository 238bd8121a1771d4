"""Warm-up carries the learning rate past the stability limit, the weights grow geometrically for dozens of finite
steps, and the loss overflows at step 163.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(256, 10)
truth = x @ torch.randn(10, 1)

model = nn.Linear(10, 1)
opt = torch.optim.SGD(model.parameters(), lr=1.6)  # related
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: min(1.0, (s + 1) / 200))
for step in range(300):
    # Without new noise the unstable mode would grow from rounding errors, at a step that depends on the CPU.
    y = truth + 0.1 * torch.randn(256, 1)
    pred = model(x)  # origin
    loss = F.mse_loss(pred, y)  # origin
    opt.zero_grad()
    loss.backward()
    opt.step()
    schedule.step()
    if step % 20 == 19:
        print(f"step {step} lr {schedule.get_last_lr()[0]:.2f} loss {loss.item():.4g}")
