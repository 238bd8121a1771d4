"""pow of a negative colour is NaN in the branch that where() discards, but its derivative is still evaluated and
0*NaN reaches the weights.

After pytorch/pytorch#187297.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def to_srgb(rgb):
    low = 12.92 * rgb
    high = 1.055 * rgb.pow(1 / 2.4) - 0.055  # origin
    return torch.where(rgb > 0.0031308, high, low)  # related


def chroma(pixels):
    ratio = pixels / pixels.sum(-1, keepdim=True)  # decoy
    return torch.nan_to_num(ratio, nan=1 / 3)


raw = torch.rand(256, 3)
raw[::32] = 0
features = torch.cat([raw, chroma(raw)], dim=-1)
target = to_srgb(raw * 0.8)

model = nn.Linear(6, 3)
nn.init.normal_(model.weight, std=0.01)
nn.init.constant_(model.bias, 0.5)
opt = torch.optim.Adam(model.parameters(), lr=0.02)
for step in range(80):
    loss = F.mse_loss(to_srgb(model(features)), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 10 == 9:
        print(step, loss.item())
