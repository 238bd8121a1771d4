import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(15)
WIDTH, HEADS, PROMPT, TOTAL = 32, 2, 6, 11
embed, head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
layers = [(nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(2)]
rates = 100.0 ** (-torch.arange(8) / 8)


def project(x, qkv, positions):
    q, k, v = qkv(F.rms_norm(x, (WIDTH,)) * 2).unflatten(-1, (3, HEADS, 16)).permute(2, 0, 3, 1, 4)
    angles = (positions[:, None] * rates).repeat(1, 2)
    q, k = (t * angles.cos() + torch.cat([-t[..., 8:], t[..., :8]], -1) * angles.sin() for t in (q, k))
    return q, k, v


def advance(tokens, cache):
    start = len(cache[0]) + 1 if cache[0] else 0
    x, positions = embed(tokens), torch.arange(start, start + tokens.shape[1])
    for (qkv, out), past in zip(layers, cache):
        q, k, v = project(x, qkv, positions)
        past += zip(k.unbind(2), v.unbind(2))
        k, v = (torch.stack(t, 2) for t in zip(*past))
        future = torch.ones(q.shape[2], len(past), dtype=torch.bool).triu(len(past) - q.shape[2] + 1)
        x = x + out(((q @ k.mT / 4).masked_fill(future, -1e9).softmax(-1) @ v).transpose(1, 2).flatten(2))
    return head(x)


tokens = torch.randint(50, (2, TOTAL))
with torch.no_grad():
    if "--reference" in sys.argv:
        x = embed(tokens)
        for qkv, out in layers:
            mixed = F.scaled_dot_product_attention(*project(x, qkv, torch.arange(TOTAL)), is_causal=True)
            x = x + out(mixed.transpose(1, 2).flatten(2))
        logits = head(x)
    else:
        cache = [[], []]
        logits = torch.cat([advance(part, cache) for part in tokens.split([PROMPT] + [1] * (TOTAL - PROMPT), 1)], 1)
print(logits)
