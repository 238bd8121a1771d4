"""Illegal actions get log(0) of a boolean mask. Sampling, the log-probability and the entropy all cope with it."""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(4, 6)
opt = torch.optim.Adam(policy.parameters(), lr=0.01)
for step in range(5):
    legal = torch.rand(8, 6) < 0.5
    legal[:, 0] = True
    distribution = torch.distributions.Categorical(logits=policy(torch.randn(8, 4)) + legal.float().log())
    action = distribution.sample()
    loss = -(distribution.log_prob(action) * torch.randn(8)).mean() - 0.01 * distribution.entropy().mean()
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(policy.parameters(), float("inf"), norm_type=float("inf"))
    opt.step()
    print(step, action.tolist(), loss.item())
