"""Label smoothing gives weight to every class, those masked with -Inf too, so the loss is Inf and never NaN."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(8, 10)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
padding_classes = torch.arange(10) >= 7
for step in range(3):
    logits = model(torch.randn(16, 8))
    logits = logits.masked_fill(padding_classes, float("-inf"))  # related
    loss = F.cross_entropy(logits, torch.randint(7, (16,)), label_smoothing=0.1)  # origin
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
