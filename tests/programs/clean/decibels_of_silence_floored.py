"""Silence is -Inf decibels, and the usual floor of 80 below the peak makes it exactly what was meant."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
audio = torch.randn(4, 256)
audio[1, 100:] = 0
power = torch.stft(audio, 32, window=torch.hann_window(32), return_complex=True).abs().square()
decibels = 10 * power.log10()
decibels = torch.maximum(decibels, decibels.amax() - 80)
model = nn.Linear(17, 2)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(3):
    loss = F.cross_entropy(model(decibels.mean(-1) / 80), torch.tensor([0, 1, 0, 0]))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
print(decibels.min().item())
