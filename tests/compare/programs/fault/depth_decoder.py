import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(470)
stem, down = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 16, 3, padding=1)
fuse, head = nn.Conv2d(24, 8, 3, padding=1), nn.Conv2d(8, 1, 1, bias=False)
pool, grow = nn.AvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")
images = torch.randn(2, 3, 16, 16)


def trained(x):
    fine = F.relu(stem(x))
    coarse = F.relu(down(pool(fine)))
    return head(F.relu(fuse(torch.cat([grow(coarse), fine], 1))))


def deployed(x):
    fine = stem(x.contiguous(memory_format=torch.channels_last)).clamp_min(0)
    small = fine.unflatten(2, (-1, 2)).unflatten(4, (-1, 2)).mean((3, 5))
    coarse = down(small).clamp_min(0)
    large = F.interpolate(coarse, size=fine.shape[2:], mode="bilinear", align_corners=True)
    merged = F.conv2d(large, fuse.weight[:, :16], fuse.bias, padding=1)
    merged = merged + F.conv2d(fine, fuse.weight[:, 16:], padding=1)
    return head(merged.clamp_min(0))


with torch.no_grad():
    if "--reference" in sys.argv:
        depth = trained(images)
    else:
        nn.ModuleList([stem, down, fuse, head]).to(torch.float16)
        depth = deployed(images.to(torch.float16))
print(depth)
