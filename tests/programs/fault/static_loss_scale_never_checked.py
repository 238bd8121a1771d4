"""A fixed loss scale overflows the float16 gradients, and nothing skips the step as a real loss scaler would."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
SCALE = 2.0**20
model = nn.Linear(8, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(3):
    x = torch.randn(8, 8)
    with torch.autocast("cpu", dtype=torch.float16):
        prediction = model(x)
    loss = F.mse_loss(prediction.float(), 3 * x[:, :1])  # origin
    opt.zero_grad()
    (loss * SCALE).backward()
    for p in model.parameters():
        p.grad.div_(SCALE)
    opt.step()
    print(step, loss.item())
