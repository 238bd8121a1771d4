"""Rays along an axis divide by a zero direction. The slab test counts on the resulting infinities to lose."""

import torch

torch.manual_seed(0)
origins = torch.rand(6, 3) - 0.5
directions = torch.randn(6, 3)
directions[:3] = torch.eye(3)
inverse = 1 / directions
low, high = (-1 - origins) * inverse, (1 - origins) * inverse
enter = torch.minimum(low, high).amax(-1)
leave = torch.maximum(low, high).amin(-1)
print((enter < leave).tolist(), (leave - enter).tolist())
