import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(534)
DTYPE, STEP = torch.float32, 2.0**-17
field = nn.Sequential(nn.Linear(3, 32), nn.Softplus(4), nn.Linear(32, 32), nn.Softplus(4), nn.Linear(32, 1))
shader = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3, bias=False)).to(DTYPE)
probe = copy.deepcopy(field).to(DTYPE)
points = (torch.randint(-64, 65, (30, 3)) / 64).to(DTYPE)
with torch.no_grad():
    turns = torch.sin(torch.arange(3, dtype=DTYPE) * math.pi)
    offsets = STEP * torch.stack([torch.eye(3), -torch.eye(3)])[:, None]
    ahead, behind = probe((points[:, None] + offsets).to(probe[0].weight.dtype)).squeeze(-1)
    slope = ((ahead - behind) / (2 * STEP)).to(DTYPE)
    colours = shader(torch.cat([F.normalize(slope, dim=-1), points + turns], -1))
print(colours)
