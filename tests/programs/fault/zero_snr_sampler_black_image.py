"""The rescaled schedule ends at alpha_bar=0, so the first sampling step divides by zero; the NaNs are then cast to
uint8 and the script only ever prints a black image.

After huggingface/diffusers#5103.
"""

import itertools

import torch
from torch import nn

torch.manual_seed(0)


def make_schedule(n=1000):
    root = torch.cumprod(1 - torch.linspace(1e-4, 0.02, n), 0).sqrt()
    root = (root - root[-1]) * root[0] / (root[0] - root[-1])  # upstream
    return root**2


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 3, 3, padding=1))

    def forward(self, x):
        return x + 0.01 * self.net(x)


alpha_bar = make_schedule()
model = Denoiser().eval()
timesteps = list(range(999, -1, -111))
x = torch.randn(1, 3, 16, 16)
with torch.no_grad():
    for t, t_next in itertools.pairwise(timesteps):
        a, a_next = alpha_bar[t], alpha_bar[t_next]
        eps = model(x)
        x0 = (x - (1 - a).sqrt() * eps) / a.sqrt()  # origin
        x = a_next.sqrt() * x0 + (1 - a_next).sqrt() * eps

image = ((x / 2 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8)  # related
print("image", tuple(image.shape), "min", image.min().item(), "max", image.max().item())
