"""The cache's unwritten tail gets attention weight 0, but 0 * NaN is NaN. The keys' tail is masked, and harmless."""

import torch

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
keys = torch.empty(16, 8)  # decoy
values = torch.empty(16, 8)  # origin
for position in range(4):
    q, keys[position], values[position] = torch.randn(3, 8)
    scores = (keys * q).sum(-1).masked_fill(torch.arange(16) > position, float("-inf"))
    mixed = (scores.softmax(-1)[:, None] * values).sum(0)  # origin
    print(position, mixed.norm().item())
