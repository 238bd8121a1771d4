"""Cropping leaves one box with zero width, log(0) is -Inf, and the loss is Inf for that one step while gradients and
weights stay finite.

After amdegroot/ssd.pytorch#116.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
anchor_centre, anchor_size = torch.tensor([50.0, 50.0]), torch.tensor([20.0, 20.0])


def crop(boxes, limit=100.0):
    return boxes.clamp(0, limit)  # upstream


def encode(boxes):
    centre = (boxes[:, :2] + boxes[:, 2:]) / 2
    size = boxes[:, 2:] - boxes[:, :2]
    offset = (centre - anchor_centre) / anchor_size
    scale = torch.log(size / anchor_size)  # origin
    return torch.cat([offset, scale], dim=1)


corner = torch.rand(80, 2) * 70
corner[51, 0] = 103.0
boxes = torch.cat([corner, corner + 8 + torch.rand(80, 2) * 20], dim=1)
features = boxes / 100 + 0.01 * torch.randn(80, 4)

head = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4))
opt = torch.optim.SGD(head.parameters(), lr=0.1)
running = 0.0
for idx in torch.arange(80).split(8):
    loss = F.smooth_l1_loss(head(features[idx]), encode(crop(boxes[idx])))
    opt.zero_grad()
    loss.backward()
    opt.step()
    running += loss.item()
print("epoch loss", running / 10)
