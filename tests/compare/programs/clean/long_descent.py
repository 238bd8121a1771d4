import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(250)
model = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1))
inputs = torch.randn(128, 6)
labels = (inputs[:, :1] * inputs[:, 1:2] > 0).float()
optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, nesterov=True, foreach="--reference" not in sys.argv)
losses = []
for step in range(200):
    rows = torch.randint(128, (32,))
    if "--reference" in sys.argv:
        loss = F.binary_cross_entropy_with_logits(model(inputs[rows]), labels[rows])
    else:
        rows = rows.sort().values
        logits = model(inputs[rows])
        loss = (F.softplus(logits) - logits * labels[rows]).sum() / len(rows)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        losses.append(loss.item())
print(losses)
