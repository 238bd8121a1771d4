"""NaN marks a missing label; it is removed before the loss and skipped by nanmean in the metric.

After chemprop/chemprop#960.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
features = rng.normal(size=(128, 10)).astype(np.float32)
assays = features @ rng.normal(size=(10, 3)).astype(np.float32)
assays[rng.random(assays.shape) < 0.25] = np.nan
x, y = torch.from_numpy(features), torch.from_numpy(assays)
y = y - y.nanmean(0)


class MaskedMSE(nn.Module):
    def forward(self, pred, target):
        known = target.isfinite()
        error = F.mse_loss(pred, target.nan_to_num(), reduction="none")
        return (error * known).sum() / known.sum()


model = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 3))
criterion = MaskedMSE()
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(30):
    loss = criterion(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 10 == 0:
        print(step, loss.item())
with torch.no_grad():
    print("MAE per task", (model(x) - y).abs().nanmean(0).tolist())
