"""A dispatch mode turns torch.compile off, and crashes on fullgraph, cond and flex_attention."""

import torch
from _digest import digest
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

torch.manual_seed(0)
graphs = []


def counting_backend(graph, inputs):
    graphs.append(graph)
    return graph


model = nn.Sequential(nn.Linear(8, 8), nn.GELU())
x = torch.randn(4, 8)
print("compiled", digest(torch.compile(model, backend=counting_backend)(x)), "graphs", len(graphs))
y = torch.compile(lambda x: model(x).sin(), backend="aot_eager")(x)
y.sum().backward()
print("function", digest(y, model[0].weight.grad))

whole = nn.Sequential(nn.Linear(8, 8), nn.GELU())
y = torch.compile(whole, backend="aot_eager", fullgraph=True)(x)
y.sum().backward()
print("fullgraph", digest(y, whole[0].weight.grad))

x = torch.randn(4, requires_grad=True)
y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
y.sum().backward()
print("cond", digest(y, x.grad))


def causal(batch, head, query, key):
    return query >= key


def by_distance(score, batch, head, query, key):
    return score + (key - query) * 0.1


q = torch.randn(1, 2, 16, 16)
mask = create_block_mask(causal, 1, 2, 16, 16, device="cpu")
print("flex", digest(flex_attention(q, q, q, score_mod=by_distance, block_mask=mask)))
print("numpy", torch.compile(lambda x: x.numpy() * 2, backend="eager", fullgraph=True)(torch.ones(2)))
