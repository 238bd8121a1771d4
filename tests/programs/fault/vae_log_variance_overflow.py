"""One batch arrives as raw pixel values, and the exponential of its log-variance overflows float32."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder, decoder = nn.Linear(12, 8), nn.Linear(4, 12)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-3)
for step in range(6):
    x = torch.rand(16, 12) * (1000 if step == 4 else 1)
    mean, log_var = encoder(x).chunk(2, dim=-1)
    variance = log_var.exp()  # origin
    z = mean + (variance + 1e-8).sqrt() * torch.randn(16, 4)
    divergence = 0.5 * (mean**2 + variance - log_var - 1).sum(-1).mean()
    loss = F.mse_loss(decoder(z), x) + divergence
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
