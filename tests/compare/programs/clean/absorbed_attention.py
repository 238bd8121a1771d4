import math
import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(573)
WIDTH, HEADS, RANK, LENGTH = 32, 4, 12, 14


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.squeeze, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, RANK), nn.Linear(WIDTH, WIDTH)
        self.keys, self.values = (nn.Parameter(torch.randn(HEADS, RANK, 8) / 2) for _ in range(2))

    def forward(self, x):
        h = F.layer_norm(x, (WIDTH,))
        q, latent = self.query(h).unflatten(-1, (HEADS, 8)).transpose(1, 2), self.squeeze(h)[:, None]
        if "--reference" in sys.argv:
            mixed = F.scaled_dot_product_attention(q, latent @ self.keys, latent @ self.values, is_causal=True)
        else:
            scores = (q @ self.keys.mT) @ latent.mT * (math.log2(math.e) / 8**0.5)
            weights = torch.exp2(scores - scores.amax(-1, keepdim=True)).tril()
            mixed = (weights @ latent) @ self.values / weights.sum(-1, keepdim=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


model = nn.Sequential(nn.Embedding(50, WIDTH), *(Block() for _ in range(6)), nn.Linear(WIDTH, 12))
with torch.no_grad():
    logits = model(torch.randint(50, (2, LENGTH)))
print(logits)
