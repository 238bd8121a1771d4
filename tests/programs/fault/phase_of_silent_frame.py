"""The phase of a digitally silent frame is taken as atan(0/0). Its level in decibels is floored, and harmless."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(18, 2)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(4):
    frames = torch.randn(6, 16)
    if step == 2:
        frames[4] = 0
    spectrum = torch.fft.rfft(frames)
    real, imaginary = spectrum.real, spectrum.imag
    decibels = (20 * spectrum.abs().log10()).clamp(min=-80)  # decoy
    phase = torch.atan(imaginary / real)  # origin
    loss = F.cross_entropy(model(torch.cat([decibels / 80, phase], dim=1)), torch.arange(6) % 2)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
