import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(604)
WIDTH, HEADS, LENGTHS = 32, 2, [11, 4, 8, 6]
embed, places, head = nn.Embedding(60, WIDTH), nn.Embedding(11, WIDTH), nn.Linear(WIDTH, 20)
layers = nn.ModuleList(nn.ModuleList([nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)]) for _ in range(4))


def last_logits(tokens):
    real = tokens != 0
    x = embed(tokens) + places((real.cumsum(1) - 1).clamp_min(0))
    allowed = real[:, None, None] & torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).tril()
    for qkv, out in layers:
        q, k, v = qkv(F.layer_norm(x, (WIDTH,))).unflatten(-1, (3, HEADS, 16)).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT / 4).masked_fill(~allowed, torch.finfo(x.dtype).min)
        x = x + out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
    return head(x[:, -1])


prompts = [torch.randint(1, 60, (length,)) for length in LENGTHS]
with torch.no_grad():
    if "--reference" in sys.argv:
        logits = torch.cat([last_logits(prompt[None]) for prompt in prompts])
    else:
        nn.ModuleList([embed, places, head, layers]).to(torch.float16)
        logits = last_logits(torch.stack([F.pad(prompt, (11 - len(prompt), 0)) for prompt in prompts]))
print(logits)
