"""The mask is finite so that a padded row is safe, but in float16 any score below -16 tips it over into -Inf."""

import torch

torch.manual_seed(0)
LOWEST = torch.finfo(torch.float16).min
q = (torch.rand(2, 5, 8) + 2).half()
k = -(torch.rand(2, 5, 8) + 2).half()
v = torch.randn(2, 5, 8).half()
real = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 0, 0, 0]], dtype=torch.float16)
mask = (1 - real)[:, None, :] * LOWEST
scores = q @ k.transpose(1, 2)
scores = scores + mask  # origin
weights = scores.softmax(-1)  # related
print((weights @ v).float().mean().item())
