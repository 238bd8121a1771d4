"""Counting a fake tensor aborts export, and any dispatch mode crashes jit.trace of `x * 2`."""

import torch
from _digest import digest
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.GELU())
x = torch.randn(4, 8)
for strict in (False, True):
    exported = torch.export.export(model, (x,), strict=strict, dynamic_shapes=({0: torch.export.Dim("batch")},))
    print("export", len(exported.graph.nodes), digest(exported.module()(x)))
print("decomposed", len(exported.run_decompositions().graph.nodes))


@torch.jit.script
def scripted(x):
    return (x * 2).tanh() + x.sigmoid()


x = torch.randn(4, 8, requires_grad=True)
for _ in range(4):
    scripted(x).sum().backward()
print("script", digest(scripted(x), x.grad), digest(torch.jit.script(model)(x)))
traced = torch.jit.trace(model, x)
print("traced module", digest(traced(x)), len(list(traced.inlined_graph.nodes())))
traced = torch.jit.trace(lambda x: x * 2 + 1, x)
print("traced function", digest(traced(x)), len(list(traced.graph.nodes())))
print("fx", len(torch.fx.symbolic_trace(model).graph.nodes))
