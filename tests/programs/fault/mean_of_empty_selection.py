"""When no pair violates the margin any more the selection is empty and its mean is NaN, born from an input that
holds no bad value.

After KevinMusgrave/pytorch-metric-learning#107.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, x):
        return self.net(x).squeeze(-1)


def ranking_loss(good, bad, margin=0.5):
    violation = F.relu(margin - good + bad)
    active = violation[violation > 0]  # related
    return active.mean()  # origin


model = Ranker()
opt = torch.optim.SGD(model.parameters(), lr=0.05)
best = torch.tensor(float("inf"))  # decoy
for epoch in range(4):
    losses = []
    for _ in range(5):
        good, bad = torch.randn(16, 8) + 0.8, torch.randn(16, 8) - 0.8
        loss = ranking_loss(model(good), model(bad))
        opt.zero_grad()
        loss.backward()
        opt.step()
        losses.append(loss.detach())
    epoch_loss = torch.stack(losses).mean()
    if epoch_loss < best:
        best = epoch_loss
    print(epoch, epoch_loss.item())
