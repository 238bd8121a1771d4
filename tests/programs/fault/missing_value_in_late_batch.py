"""One feature value is NaN before it reaches torch; the NaN targets present from step 0 are masked correctly and are
harmless.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)
rng = np.random.default_rng(0)


class Readings(Dataset):
    def __init__(self, n):
        rows = [[f"{v:.3f}" for v in row] for row in rng.normal(size=(n, 6))]
        rows[77][4] = "n/a"
        self.features = np.genfromtxt([",".join(r) for r in rows], delimiter=",", dtype=np.float32)  # upstream
        self.targets = (self.features[:, :2] * 2).astype(np.float32)
        self.targets[::3, 1] = np.nan

    def __len__(self):
        return len(self.features)

    def __getitem__(self, i):
        y = torch.from_numpy(self.targets[i])  # decoy
        x = torch.from_numpy(self.features[i])  # origin
        return x, y


model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step, (x, y) in enumerate(DataLoader(Readings(96), batch_size=8)):  # origin
    known = ~y.isnan()
    pred = model(x)  # origin
    loss = F.mse_loss(pred[known], y[known])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
