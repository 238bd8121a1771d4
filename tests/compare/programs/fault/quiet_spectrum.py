import math

import torch
from torch import nn

torch.manual_seed(633)
BINS = 16
net = nn.Sequential(nn.Linear(BINS, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 5, bias=False))
net = net.to(torch.float16)
loudness = torch.tensor([3e-2, 6e-5, 1e-2, 8e-5, 5e-5, 2e-3])[:, None, None]
frames = (torch.randn(6, 10, 32) * loudness).to(torch.float16)
angles = torch.outer(torch.arange(32), torch.arange(1, BINS + 1)) * (2 * math.pi / 64)
window = torch.hann_window(32).to(frames.dtype)
cosines, sines = angles.cos().to(frames.dtype), angles.sin().to(frames.dtype)
with torch.no_grad():
    shaped = frames * 8 * window
    real, imaginary = shaped @ cosines / 8, shaped @ sines / 8
    power = real.square() + imaginary.square() + 1e-8
    levels = power.float().clamp_min(1e-12).log10()
    scores = net(((levels + 6) / 2).to(frames.dtype)).mean(1)
print(scores)
