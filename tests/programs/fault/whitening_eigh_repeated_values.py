"""Two dead channels give the covariance a repeated eigenvalue, and the derivative of eigh divides by their gap."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def whiten(h):
    h = h - h.mean(0)
    covariance = h.T @ h / len(h) + 1e-3 * torch.eye(6)
    values, vectors = torch.linalg.eigh(covariance)  # origin
    return h @ (vectors * values.rsqrt()) @ vectors.T


encoder, head = nn.Linear(10, 6), nn.Linear(6, 1)
opt = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.01)
for step in range(5):
    x = torch.randn(64, 10)
    keep = torch.arange(6) >= (2 if step == 2 else 0)
    loss = F.mse_loss(head(whiten(encoder(x) * keep)), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
