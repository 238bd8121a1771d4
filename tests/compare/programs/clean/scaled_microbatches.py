import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(303)
SCALE = 1024.0
model = nn.Sequential(nn.Linear(10, 40), nn.GELU(), nn.Linear(40, 40), nn.GELU(), nn.Linear(40, 5))
rule = torch.randn(10, 5)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
losses = []
for step in range(15):
    inputs = torch.randn(48, 10)
    labels = (inputs @ rule).argmax(-1)
    optimizer.zero_grad()
    if "--reference" in sys.argv:
        total = F.cross_entropy(model(inputs), labels)
        total.backward()
    else:
        total = 0.0
        for given, wanted in zip(inputs.chunk(4), labels.chunk(4)):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.cross_entropy(model(given), wanted) / 4
            (loss * SCALE).backward()
            total = total + loss.detach()
        for p in model.parameters():
            p.grad /= SCALE
    optimizer.step()
    losses.append(total.item())
print(losses)
