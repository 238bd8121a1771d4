import math
import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(556)
STEPS, PEAK = 12, 0.1


def rate(step):
    return min((step + 1) / 5, 0.5 + 0.5 * math.cos(math.pi * step / (STEPS + 1)))


model = nn.Sequential(nn.Linear(9, 24), nn.LayerNorm(24), nn.SiLU(), nn.Linear(24, 4))
inputs = torch.randn(64, 9)
labels = inputs[:, :4].argmax(-1)
optimizer = torch.optim.SGD(model.parameters(), lr=PEAK, momentum=0.9)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate) if "--reference" in sys.argv else None
losses = []
for step in range(STEPS):
    if schedule is None:
        optimizer.param_groups[0]["lr"] = PEAK * rate(step + 1)
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if schedule is not None:
        schedule.step()
    losses.append(loss.item())
print(losses)
