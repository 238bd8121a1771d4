import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(585)
WIDTH, VOCAB = 32, 64
embed, head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, 96), nn.GELU(), nn.Linear(96, WIDTH)) for _ in range(6))
tokens = torch.randint(VOCAB, (3, 8))


def whole(tokens):
    x = embed(tokens)
    for block in blocks:
        x = x + block(F.layer_norm(x, (WIDTH,)))
    return head(x).softmax(-1)


def sharded(tokens):
    x = embed(tokens).transpose(0, 1).contiguous()
    for up, _, down in blocks:
        normed = F.layer_norm(x, (WIDTH,))
        shards = zip(up.weight.chunk(4), up.bias.chunk(4), down.weight.chunk(4, 1))
        x = x + (sum(F.linear(F.gelu(F.linear(normed, w, b)), d) for w, b, d in shards) + down.bias)
    parts = [F.linear(x, w).float() for w in head.weight.chunk(4)]
    total = torch.stack([part.logsumexp(-1, keepdim=True) for part in parts]).logsumexp(0)
    return torch.cat([(part - total).exp() for part in parts], -1).transpose(0, 1)


with torch.no_grad():
    if "--reference" in sys.argv:
        chances = whole(tokens)
    else:
        nn.ModuleList([embed, head, blocks]).to(torch.bfloat16)
        chances = sharded(tokens)
print(chances)
