"""Integer positions past 65,504 do not fit float16. They come from a shape, but a cast that overflows is no mask."""

import torch

torch.manual_seed(0)


def rotate(x, start):
    positions = torch.arange(start, start + len(x))
    positions = positions.to(x.dtype)  # origin
    angles = positions[:, None] * (0.1 ** torch.arange(4)).to(x.dtype)
    cos, sin = angles.cos(), angles.sin()  # related
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


for start in (0, 30_000, 70_000):
    print(start, rotate(torch.randn(4, 8).half(), start).float().norm().item())
