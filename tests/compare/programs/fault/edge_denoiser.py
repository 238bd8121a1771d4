import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(429)
WIDTH = 10
stem, last = nn.Conv2d(1, WIDTH, 3, padding=1), nn.Conv2d(WIDTH, 1, 3, padding=1, bias=False)
body = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 3, padding=1, padding_mode="reflect") for _ in range(3))
images = torch.randn(2, 1, 20, 20)


def trained(images):
    x = F.leaky_relu(stem(images), 0.2)
    for conv in body:
        x = x + F.leaky_relu(conv(x), 0.2)
    return last(x)


def ported(images):
    x = F.conv2d(F.pad(images, (1, 1, 1, 1)), stem.weight, stem.bias)
    x = torch.maximum(x, 0.2 * x)
    for conv in body:
        padded = F.pad(x, (1, 1, 1, 1), "replicate")
        update = F.conv2d(padded, conv.weight, conv.bias)
        x = x + torch.maximum(update, 0.2 * update)
    return F.conv2d(F.pad(x, (1, 1, 1, 1)), last.weight)


with torch.no_grad():
    if "--reference" in sys.argv:
        noise = trained(images)
    else:
        nn.ModuleList([stem, last, body]).to(torch.float16)
        noise = ported(images.to(torch.float16))
print(noise)
