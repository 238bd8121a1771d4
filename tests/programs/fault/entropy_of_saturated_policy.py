"""An unscaled observation drives a probability to exactly 0, and its logarithm meets it again as 0 * -Inf."""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(4, 5)
opt = torch.optim.RMSprop(policy.parameters(), lr=1e-3)
best_return = torch.full((1,), float("-inf"))  # decoy
for step in range(6):
    observation = torch.randn(8, 4)
    if step == 3:
        observation[2] *= 2000
    logits = policy(observation)
    probs = logits.softmax(-1)
    log_probs = probs.log()  # origin
    entropy = -(probs * log_probs).sum(-1)  # related
    best_return = torch.maximum(best_return, observation[:, 0].sum())
    loss = -probs[:, 0].mean() - 0.01 * entropy.mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item(), best_return.item())
