import sys

import torch
from torch import nn

torch.manual_seed(618)
model = nn.Sequential(nn.Conv2d(3, 12, 3, 2), nn.Hardswish(), nn.Conv2d(12, 16, 3, 2), nn.Hardswish(), nn.Flatten())
model.append(nn.Linear(144, 10)).eval()
pixels = torch.randint(256, (4, 16, 16, 3), dtype=torch.uint8)


def training_transform(pixels):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (pixels.permute(0, 3, 1, 2).contiguous().float() / 255 - mean) / std


def serving_transform(pixels):
    mean = torch.tensor([0.485, 0.456, 0.406])
    std = torch.tensor([0.229, 0.244, 0.225])
    scale, shift = 1 / (255 * std), -mean / std
    return torch.addcmul(shift, pixels.float(), scale).permute(0, 3, 1, 2)


with torch.no_grad():
    logits = model((training_transform if "--reference" in sys.argv else serving_transform)(pixels))
print(logits)
