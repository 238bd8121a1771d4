"""Inside a checkpointed block, the epsilon is added after the square root, too late for an all-zero padding row."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        h = self.project(x)
        length = h.square().sum(-1, keepdim=True).sqrt()  # origin
        return h / (length + 1e-6)


embed, block, head = nn.Embedding(20, 8, padding_idx=0), Block(), nn.Linear(8, 20)
opt = torch.optim.SGD([*embed.parameters(), *block.parameters(), *head.parameters()], lr=0.1)
for step in range(4):
    ids = torch.randint(1, 20, (12,))
    if step == 2:
        ids[-2:] = 0
    logits = head(checkpoint(block, embed(ids), use_reentrant=False))
    loss = F.cross_entropy(logits, ids, ignore_index=0)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
