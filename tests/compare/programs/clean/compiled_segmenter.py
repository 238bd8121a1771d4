import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(50)
model = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 1, 3, padding=1))
compiled = torch.compile(model)
images = torch.randn(4, 2, 10, 10)
masks = (F.avg_pool2d(images[:, :1], 3, 1, 1) > 0).float()
optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
losses = []
for step in range(8):
    chances = compiled(images).sigmoid()
    loss = 1 - 2 * (chances * masks).sum() / (chances.sum() + masks.sum())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(losses)
