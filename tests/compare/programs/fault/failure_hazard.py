import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(968)
DTYPE = torch.float32
net = nn.Sequential(nn.Linear(7, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)).to(DTYPE)
machines = torch.randn(48, 7).to(DTYPE)
hours = (torch.rand(48) * 3 + 0.5).to(DTYPE)
cost = (torch.rand(48) * 1e6 + 1e6).to(DTYPE)
basis = torch.linalg.qr(torch.randn(7, 7).to(DTYPE)).Q
skew = basis.T @ basis - torch.eye(7, dtype=DTYPE)
basis = basis - 0.5 * basis @ skew
with torch.no_grad():
    rate = 4e-7 * F.softplus(net(machines @ basis)).squeeze(-1)
    exposure = rate * hours
    chance = 1 - torch.exp(-exposure)
    premium = 1.2 * chance * cost
print(premium.view(12, 4).sum(-1))
