"""Deterministic mode fills torch.empty with NaN; parameters are initialised and only the written part of the cache
is read, though its tail stays NaN to the end.

After pytorch/torchtitan#2450.
"""

import torch
from torch import nn

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
D = 16


class CachedAttention(nn.Module):
    def __init__(self, max_len):
        super().__init__()
        self.qkv = nn.Parameter(torch.empty(D, 3 * D))
        nn.init.xavier_uniform_(self.qkv)
        self.register_buffer("cache", torch.empty(2, max_len, D))

    def forward(self, x, pos):
        q, k, v = (x @ self.qkv).chunk(3)
        self.cache[0, pos] = k
        self.cache[1, pos] = v
        keys, values = self.cache[:, : pos + 1]
        return x + (keys @ q / D**0.5).softmax(0) @ values


layer = CachedAttention(max_len=32).eval()
outputs = torch.empty(10, D)
with torch.no_grad():
    for pos in range(10):
        outputs[pos] = layer(torch.randn(D), pos)
print("mean", outputs.mean().item(), "std", outputs.std().item())
