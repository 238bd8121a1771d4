import sys

import torch
from torch import nn

torch.manual_seed(401)


def stage(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs, momentum=0.5), nn.ReLU())


class Served(nn.Module):
    def __init__(self, trunk, neck, head):
        super().__init__()
        self.trunk, self.head = trunk, head
        self.extras = [neck]

    def forward(self, images):
        x = self.trunk(images.contiguous(memory_format=torch.channels_last))
        for extra in self.extras:
            x = extra(x)
        return self.head(x.mean((2, 3)))


trunk, neck, head = nn.Sequential(stage(3, 8), stage(8, 12)), stage(12, 16), nn.Linear(16, 5)
with torch.no_grad():
    for _ in range(6):
        neck(trunk(torch.randn(8, 3, 8, 8)))
    if "--reference" in sys.argv:
        model = nn.Sequential(trunk, neck, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head).eval()
    else:
        model = Served(trunk, neck, head).eval()
    logits = model(torch.randn(4, 3, 8, 8) * 1.2)
print(logits)
