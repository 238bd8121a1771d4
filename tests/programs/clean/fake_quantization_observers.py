"""PyTorch's own observers start at +Inf and -Inf, are compared and saved like that, and settle during training."""

import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization import FakeQuantize, HistogramObserver, MovingAverageMinMaxObserver

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), FakeQuantize(MovingAverageMinMaxObserver), nn.ReLU(), nn.Linear(16, 1))
histogram = HistogramObserver(bins=32)
torch.save(model.state_dict(), io.BytesIO())
print(model[1].activation_post_process.min_val.item())
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(4):
    x = torch.randn(16, 8)
    loss = F.mse_loss(histogram(model(x)), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item(), model[1].scale.item())
print(histogram.min_val.item(), histogram.max_val.item())
