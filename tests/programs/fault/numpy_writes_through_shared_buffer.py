"""NumPy writes log(0) into a tensor's memory, with no op to show for it. An older, repaired Inf lay there before."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
batch = torch.zeros(8, 5)  # origin
batch.log_()  # decoy
batch.zero_()
staging = batch.numpy()  # origin
model = nn.Linear(5, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(5):
    counts = rng.integers(1, 50, (8, 5)).astype(np.float32)
    counts[6, 1] *= step != 3
    np.log(counts, out=staging)  # origin
    loss = model(batch).square().mean()  # origin
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
