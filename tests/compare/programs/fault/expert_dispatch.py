import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(337)
WIDTH, EXPERTS = 24, 6


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 32) / 5)
        self.down = nn.Parameter(torch.randn(EXPERTS, 32, WIDTH) / 8)

    def dense(self, x):
        scores = self.router(x) * 4
        gates = scores.masked_fill(scores < scores.topk(2).values[:, 1:], -1e9).softmax(-1)
        return torch.einsum("te,etw->tw", gates, F.silu(x @ self.up) @ self.down)

    def sparse(self, x):
        best, chosen = (self.router(x) * 4).softmax(-1).topk(2)
        shares = best.to(x.dtype)
        result = torch.zeros_like(x)
        for expert in range(EXPERTS):
            rows, slots = torch.where(chosen == expert)
            update = F.silu(x[rows] @ self.up[expert]) @ self.down[expert]
            result.index_add_(0, rows, update * shares[rows, slots, None])
        return result


embed, head, layers = nn.Embedding(80, WIDTH), nn.Linear(WIDTH, 12), [Mixture(), Mixture()]
with torch.no_grad():
    x = embed(torch.randint(80, (40,)))
    for layer in layers:
        normed = F.rms_norm(x, (WIDTH,))
        x = x + (layer.dense(normed) if "--reference" in sys.argv else layer.sparse(normed))
    logits = head(x)
print(logits)
