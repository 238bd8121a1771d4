import sys

import torch
from torch import nn

torch.manual_seed(978)
WIDTH = 32


def quantize(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().to(torch.int8), scale


class IntegerLinear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        (self.codes, self.scale), self.bias = quantize(linear.weight.detach()), linear.bias

    def forward(self, x):
        codes, scale = quantize(x)
        return (codes.int() @ self.codes.int().T) * scale * self.scale.T + self.bias


stem, head = nn.Linear(9, WIDTH), nn.Linear(WIDTH, 6)
blocks = [nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)) for _ in range(5)]
if "--reference" not in sys.argv:
    for block in blocks:
        block[1], block[3] = IntegerLinear(block[1]), IntegerLinear(block[3])
with torch.no_grad():
    x = stem(torch.randn(24, 9))
    for block in blocks:
        x = x + block(x)
    logits = head(x)
print(logits)
