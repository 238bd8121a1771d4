"""The distance matrix has exact zeros on its diagonal, where the derivative of sqrt is 0/0 although the forward
value is fine.

After adambielski/siamese-triplet#18.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def batch_hard_triplet(emb, labels, margin=0.3):
    squared = (emb[:, None] - emb[None]).pow(2).sum(-1)
    dist = squared.sqrt()  # origin
    same = labels[:, None] == labels[None]
    hardest_pos = dist.masked_fill(~same, float("-inf")).amax(1)  # decoy
    hardest_neg = dist.masked_fill(same, float("inf")).amin(1)  # decoy
    return F.relu(hardest_pos - hardest_neg + margin).mean()


net = nn.Sequential(nn.Linear(20, 32), nn.Tanh(), nn.Linear(32, 8))
opt = torch.optim.SGD(net.parameters(), lr=0.05)
centres = torch.randn(4, 20)
labels = torch.arange(4).repeat(4)
for step in range(5):
    x = centres[labels] + torch.randn(16, 20)
    loss = batch_hard_triplet(net(x), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
