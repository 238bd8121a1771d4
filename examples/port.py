"""A model and its bfloat16 port, which has a fault that rounding hides. `--reference` runs the original."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(4))
x = torch.randn(8, 64)


def original(x):
    for layer in layers:
        x = x + layer(x)
    return x


def port(x):
    for norm, linear, _ in layers.bfloat16():
        hidden = F.linear(F.layer_norm(x, (64,), norm.weight, norm.bias), linear.weight, linear.bias)
        x = x + hidden * torch.sigmoid(1.702 * hidden)
    return x


with torch.no_grad():
    result = original(x) if "--reference" in sys.argv else port(x.bfloat16())
print(result)
