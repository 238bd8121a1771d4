import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(76)
CLASSES, SMOOTH = 5, 0.1


def smoothed(logits, labels):
    logprobs = logits - logits.logsumexp(-1, keepdim=True)
    hot = F.one_hot(labels, CLASSES).float()
    wanted = hot * (1 - SMOOTH) + (1 - hot) * SMOOTH / (CLASSES - 1)
    return -(wanted * logprobs).sum(-1).mean()


model = nn.Sequential(nn.Conv1d(3, 12, 3), nn.ReLU(), nn.Flatten(), nn.Linear(96, CLASSES))
inputs = torch.randn(40, 3, 10)
labels = inputs[:, 0, :CLASSES].argmax(-1)
criterion = nn.CrossEntropyLoss(label_smoothing=SMOOTH) if "--reference" in sys.argv else smoothed
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
losses = []
for step in range(10):
    loss = criterion(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(losses)
