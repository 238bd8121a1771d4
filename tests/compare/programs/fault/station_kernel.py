import torch
from torch import nn

torch.manual_seed(334)
DTYPE = torch.float32
origin = torch.tensor([420.0, 515.0])
stations = (origin + torch.randint(256, (40, 2)) / 64).to(DTYPE)
sites = (origin + torch.randint(256, (24, 2)) / 64).to(DTYPE)
net = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3)).to(DTYPE)
readings = torch.randn(40, 5).to(DTYPE)
with torch.no_grad():
    values = net(readings)
    anomalies = values - values.mean(0)
    bias = anomalies.sum(0) / len(anomalies)
    lengths = sites.square().sum(-1, keepdim=True) + stations.square().sum(-1)
    squared = lengths - 2 * sites @ stations.T
    weights = (-squared / 0.5).softmax(-1)
    estimate = weights @ (anomalies - bias) + values.mean(0)
print(estimate)
