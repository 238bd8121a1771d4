import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(625)
WIDTH, HEADS, LENGTH, WINDOW = 32, 2, 20, 8
embed, head = nn.Embedding(60, WIDTH), nn.Linear(WIDTH, 16)
layers = nn.ModuleList(nn.ModuleList([nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)]) for _ in range(4))
reference = "--reference" in sys.argv


def stock(q, k, v, local):
    allowed = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
    return F.scaled_dot_product_attention(q, k, v, allowed.triu(1 - WINDOW) if local else allowed)


def manual(q, k, v, local):
    gaps = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    allowed = gaps >= 0
    if local:
        allowed = allowed & (gaps <= WINDOW)
    scores = (q @ k.mT * 0.25).masked_fill(~allowed, -1e4)
    return scores.softmax(-1) @ v


nn.ModuleList([embed, head, layers]).to(torch.float32 if reference else torch.float16)
with torch.no_grad():
    x = embed(torch.randint(60, (2, LENGTH)))
    for index, (qkv, out) in enumerate(layers):
        q, k, v = qkv(F.layer_norm(x, (WIDTH,))).unflatten(-1, (3, HEADS, 16)).permute(2, 0, 3, 1, 4)
        mixed = (stock if reference else manual)(q, k, v, local=index % 2 == 1)
        x = x + out(mixed.transpose(1, 2).flatten(2))
    logits = head(x)
print(logits)
