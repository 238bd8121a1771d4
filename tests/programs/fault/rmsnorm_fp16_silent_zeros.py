"""Squaring an activation above 256 overflows fp16, rsqrt(Inf) is 0, and the embeddings come out as exact zeros with
no NaN or Inf ever printed.

After pytorch/pytorch#133085.
"""

import torch
from torch import nn

torch.manual_seed(0)
D, T = 32, 8


class RMSNorm(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x):
        variance = x.pow(2).mean(-1, keepdim=True)  # origin
        inv = torch.rsqrt(variance + 1e-6)  # related
        return self.weight * (x * inv).to(x.dtype)


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, D)
        self.qkv = nn.Linear(D, 3 * D)
        self.proj = nn.Linear(D, D)
        self.norm = RMSNorm(D)

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        causal = torch.full((T, T), float("-inf"), dtype=x.dtype).triu(1)  # decoy
        attn = (q @ k.transpose(1, 2) / D**0.5 + causal).softmax(-1)
        x = x + self.proj(attn @ v)
        return self.norm(x)[:, -1]


model = Embedder()
with torch.no_grad():
    model.proj.bias[3] = 410.0
model = model.half().eval()

with torch.no_grad():
    vectors = model(torch.randint(50, (3, T)))
print("embedding", vectors[0, :6].tolist())
print("norms", vectors.float().norm(dim=-1).tolist())
