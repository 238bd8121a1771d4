import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(710)
WIDTH, HEADS = 32, 4
own, cross = (nn.MultiheadAttention(WIDTH, HEADS, bias=False, batch_first=True) for _ in range(2))
ff = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, 8))
queries, memory = torch.randn(2, 6, WIDTH), torch.randn(2, 15, WIDTH)


def project(attention, *inputs):
    return (F.linear(x, w).unflatten(-1, (HEADS, 8)) for x, w in zip(inputs, attention.in_proj_weight.chunk(3)))


def ported(x, memory):
    q, k, v = project(own, x, x, x)
    weights = torch.einsum("bqhd,bkhd->bhqk", q * 8**-0.5, k).softmax(-1)
    x = x + own.out_proj(torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2))
    q, k, v = project(cross, x, memory, memory)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k)
    weights = scores.softmax(-1)
    return x + cross.out_proj(torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2))


with torch.no_grad():
    if "--reference" in sys.argv:
        x = queries + own(queries, queries, queries, need_weights=False)[0]
        x = x + cross(x, memory, memory, need_weights=False)[0]
    else:
        nn.ModuleList([own, cross, ff]).to(torch.bfloat16)
        x = ported(queries.to(torch.bfloat16), memory.to(torch.bfloat16))
    outputs = ff(x)
print(outputs)
