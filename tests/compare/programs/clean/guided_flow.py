import torch
from torch import nn

torch.manual_seed(153)
net = nn.Sequential(nn.Linear(14, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 8)).to(torch.bfloat16)
prompt, x = torch.randn(16, 4), torch.randn(16, 8)
with torch.no_grad():
    for t in torch.linspace(0, 1, 31)[:-1]:
        clock = torch.stack([(3 * t).sin(), (3 * t).cos()]).expand(16, 2)
        both = torch.stack([torch.cat([x, clock, prompt], -1), torch.cat([x, clock, 0 * prompt], -1)])
        told, free = net(both.to(torch.bfloat16)).float()
        x = x + (free + 2.5 * (told - free)) * 8 / 30
print(x)
