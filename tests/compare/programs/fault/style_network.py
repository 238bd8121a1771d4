import sys

import torch
from torch import nn

torch.manual_seed(90)
WIDTH = 16


class PlainNorm(nn.Module):
    def __init__(self, stock):
        super().__init__()
        self.scale, self.shift, self.count = stock.weight, stock.bias, stock.num_groups

    def forward(self, x):
        groups = x.reshape(len(x), self.count, -1)
        centred = groups - groups.mean(-1, keepdim=True)
        variance = groups.var(-1, keepdim=True)
        normed = (centred / (variance + 1e-5).sqrt()).view_as(x)
        return normed * self.scale[:, None, None] + self.shift[:, None, None]


class Swish(nn.Module):
    def forward(self, x):
        return x / (1 + torch.exp(-x))


layers = [nn.Conv2d(3, WIDTH, 3, padding=1), nn.SiLU()]
for _ in range(3):
    layers += [nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.GroupNorm(4, WIDTH), nn.SiLU()]
if "--reference" not in sys.argv:
    layers = [PlainNorm(m) if isinstance(m, nn.GroupNorm) else Swish() if isinstance(m, nn.SiLU) else m for m in layers]
model = nn.Sequential(*layers, nn.Conv2d(WIDTH, 3, 1)).eval()
with torch.no_grad():
    painted = model(torch.rand(2, 3, 10, 10))
print(painted)
