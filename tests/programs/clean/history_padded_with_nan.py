"""NaN marks what has not happened yet. The table is saved, printed and handed to NumPy with its gaps still in it."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
model.register_buffer("history", torch.full((8,), float("nan")))
opt = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
x = torch.randn(32, 4)


def closure():
    opt.zero_grad()
    loss = F.mse_loss(model(x), x[:, :1].sin())
    loss.backward()
    return loss


for epoch in range(3):
    model.history[epoch] = opt.step(closure).detach()
    torch.save(model.state_dict(), io.BytesIO())
print(model.history, np.nanmin(model.history.numpy()), model.history.isnan().any().item())
