import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(244)
net = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 3))
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)


def two_passes(states, actions, rewards, following):
    with torch.no_grad():
        target = rewards + 0.9 * net(following).max(-1).values
    return F.mse_loss(net(states).gather(1, actions[:, None]).squeeze(1), target)


def one_pass(states, actions, rewards, following):
    present, future = net(torch.cat([states, following])).chunk(2)
    target = rewards + 0.9 * future.amax(-1)
    surprise = (present * F.one_hot(actions, 3)).sum(-1) - target
    return surprise.square().mean()


objective = two_passes if "--reference" in sys.argv else one_pass
losses = []
for step in range(8):
    states, actions = torch.randn(32, 6), torch.randint(3, (32,))
    loss = objective(states, actions, states[:, 0] + actions, 0.8 * states + 0.3 * torch.randn(32, 6))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(losses)
