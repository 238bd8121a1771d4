"""No transition leads to the start tag, so logsumexp sees only -Inf there. The loss is finite; its slope is not."""

import torch
from torch import nn

torch.manual_seed(0)
TAGS, START = 4, 0
emit = nn.Linear(6, TAGS)
transitions = nn.Parameter(0.1 * torch.randn(TAGS, TAGS))
forbidden = (torch.arange(TAGS) == START).expand(TAGS, TAGS)
opt = torch.optim.SGD([*emit.parameters(), transitions], lr=0.1)
for step in range(3):
    emissions = emit(torch.randn(5, 6))
    allowed = transitions.masked_fill(forbidden, float("-inf"))  # related
    alpha = emissions[0]
    for emission in emissions[1:]:
        alpha = torch.logsumexp(alpha[:, None] + allowed, dim=0) + emission  # origin
    loss = alpha.logsumexp(0) - emissions[:, 1].sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
