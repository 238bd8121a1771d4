import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(691)


def clip(parameters, limit):
    norms = torch.stack([p.grad.square().sum().sqrt() for p in parameters])
    total = norms.sum()
    factor = (limit / (total + 1e-6)).clamp(max=1.0)
    for p in parameters:
        p.grad.mul_(factor)


rnn, head = nn.GRU(4, 16, batch_first=True), nn.Linear(16, 2)
parameters = [*rnn.parameters(), *head.parameters()]
optimizer = torch.optim.SGD(parameters, lr=0.2, momentum=0.5)
losses = []
for step in range(8):
    inputs = torch.randn(16, 6, 4)
    loss = F.mse_loss(head(rnn(inputs)[0]), inputs[..., :2].cumsum(1))
    optimizer.zero_grad()
    loss.backward()
    (nn.utils.clip_grad_norm_ if "--reference" in sys.argv else clip)(parameters, 0.5)
    optimizer.step()
    losses.append(loss.item())
print(losses)
