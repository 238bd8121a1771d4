import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(702)
WIDTH = 32
stem, head = nn.Conv2d(3, WIDTH, 4, 4), nn.Linear(WIDTH, 10)
across = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
mlps = nn.ModuleList(
    nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 96), nn.GELU(), nn.Linear(96, WIDTH)) for _ in range(3)
)
images = torch.randn(4, 3, 16, 16)


def original(images):
    x = stem(images).flatten(2).mT
    for mix, mlp in zip(across, mlps):
        x = x + mix(x.mT).mT
        x = x + mlp(x)
    return head(x)


def ported(images):
    x = F.linear(F.unfold(images, 4, stride=4).mT, stem.weight.flatten(1), stem.bias)
    for mix, (norm, up, _, down) in zip(across, mlps):
        x = x + (mix.weight @ x + mix.bias[:, None])
        hidden = F.linear(F.layer_norm(x, (WIDTH,), norm.weight, norm.bias), up.weight, up.bias)
        hidden = hidden * torch.sigmoid(1.702 * hidden)
        x = x + F.linear(hidden, down.weight, down.bias)
    return F.linear(x, head.weight, head.bias)


with torch.no_grad():
    if "--reference" in sys.argv:
        logits = original(images)
    else:
        nn.ModuleList([stem, head, across, mlps]).to(torch.bfloat16)
        logits = ported(images.to(torch.bfloat16))
print(logits)
