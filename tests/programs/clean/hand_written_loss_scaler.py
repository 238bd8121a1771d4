"""A loss scaler of the program's own looks for overflow in the gradients, skips those steps and lowers its scale."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
scale = 2.0**22
for step in range(14):
    x = torch.randn(16, 8)
    with torch.autocast("cpu", dtype=torch.float16):
        prediction = model(x)
    loss = F.mse_loss(prediction.float(), x[:, :1])
    opt.zero_grad()
    (loss * scale).backward()
    if any(p.grad.isinf().any() or p.grad.isnan().any() for p in model.parameters()):
        scale /= 4
        print(step, "overflow; the scale is now", scale)
        continue
    for p in model.parameters():
        p.grad.div_(scale)
    opt.step()
    print(step, loss.item())
