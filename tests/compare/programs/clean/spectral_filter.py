import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(797)
WIDTH, LENGTH = 12, 48


def direct(x, kernel):
    return F.conv1d(F.pad(x, (LENGTH - 1, 0)), kernel.flip(-1)[:, None], groups=WIDTH)


def spectral(x, kernel):
    product = torch.fft.rfft(x, 2 * LENGTH) * torch.fft.rfft(kernel, 2 * LENGTH)
    return torch.fft.irfft(product)[..., :LENGTH]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(WIDTH, LENGTH) * torch.exp(-torch.arange(LENGTH) / 8) / 2)
        self.project, self.out = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        gate, value = self.project(F.layer_norm(x, (WIDTH,))).chunk(2, -1)
        return x + self.out(convolve(value.mT, self.kernel).mT * F.silu(gate))


convolve = direct if "--reference" in sys.argv else spectral
model = nn.Sequential(nn.Linear(3, WIDTH), *(Block() for _ in range(5)), nn.Linear(WIDTH, 2))
with torch.no_grad():
    forecast = model(torch.randn(2, LENGTH, 3))
print(forecast)
