"""The last minibatch holds one sample, whose unbiased standard deviation is 0/0 whatever epsilon is added."""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
opt = torch.optim.Adam(policy.parameters(), lr=1e-3)
states, actions, returns = torch.randn(65, 4), torch.randint(2, (65,)), torch.randn(65)
legal = torch.tensor([True, True, False])
for batch in torch.arange(65).split(16):
    logits = policy(states[batch]).masked_fill(~legal, float("-inf"))  # decoy
    log_prob = logits.log_softmax(-1).gather(1, actions[batch, None]).squeeze(1)
    advantage = returns[batch]
    spread = advantage.std()  # origin
    advantage = (advantage - advantage.mean()) / (spread + 1e-8)
    loss = -(log_prob * advantage).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(len(batch), loss.item())
