import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(272)
WIDTH, HEADS, LENGTH = 32, 2, 24


def blockwise(q, k, v):
    peak = torch.full_like(q[..., :1], -1e30)
    total, mixed = torch.zeros_like(peak), torch.zeros_like(q)
    for keys, values in zip(k.split(8, 2), v.split(8, 2)):
        scores = q @ keys.mT / 4
        higher = torch.maximum(peak, scores.amax(-1, keepdim=True))
        shrink, weights = (peak - higher).exp(), (scores - higher).exp()
        total = total + weights.sum(-1, keepdim=True)
        mixed = mixed * shrink + weights @ values
        peak = higher
    return mixed / total


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.ff = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(F.layer_norm(x, (WIDTH,))).unflatten(-1, (3, HEADS, 16)).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.ff(x)


attend = F.scaled_dot_product_attention if "--reference" in sys.argv else blockwise
model = nn.Sequential(nn.Embedding(60, WIDTH), Block(), Block(), nn.Linear(WIDTH, 10))
with torch.no_grad():
    logits = model(torch.randint(60, (2, LENGTH)))
print(logits)
