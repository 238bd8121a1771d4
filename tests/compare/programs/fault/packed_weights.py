import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(278)
WIDTH, GROUP = 32, 16


def quantize(weight):
    groups = weight.detach().view(len(weight), -1, GROUP)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scale = (high - low) / 15
    return ((groups - low) / scale).round().to(torch.uint8), scale, low


class PackedLinear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        codes, self.scale, self.low = quantize(linear.weight)
        self.packed, self.bias = codes[..., 0::2] | (codes[..., 1::2] << 4), linear.bias

    def forward(self, x):
        packed = self.packed
        codes = torch.stack([packed >> 4, packed & 15], -1).flatten(-2)
        weight = torch.addcmul(self.low, codes.float(), self.scale).flatten(1)
        return F.linear(x, weight, self.bias)


model = nn.Sequential(nn.Linear(10, WIDTH), nn.GELU(), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
model.extend([nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 5)])
with torch.no_grad():
    for index in (2, 4):
        if "--reference" in sys.argv:
            codes, scale, low = quantize(model[index].weight)
            model[index].weight.copy_((codes * scale + low).flatten(1))
        else:
            model[index] = PackedLinear(model[index])
    logits = model(torch.randn(20, 10))
print(logits)
