"""The average's bias correction is off by one and divides by zero. Training is fine; only the saved copy is not."""

import io

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
DECAY = 0.9
model = nn.Linear(6, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
average = torch.zeros(1, 6)
snapshots = []
for step in range(5):
    x = torch.randn(16, 6)
    loss = F.mse_loss(model(x), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
    average.lerp_(model.weight.detach(), 1 - DECAY)
    snapshots.append(average / (1 - DECAY**step))  # origin
    print(step, loss.item())
soup = torch.stack(snapshots).mean(0)
torch.save({"weight": soup}, io.BytesIO())  # related
