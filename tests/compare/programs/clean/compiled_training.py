import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(227)
model = nn.Sequential(nn.Linear(10, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 4))
inputs = torch.randn(48, 10)
labels = (inputs @ torch.randn(10, 4)).argmax(-1)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


@torch.compile
def objective(inputs, labels):
    return F.cross_entropy(model(inputs), labels, label_smoothing=0.05)


losses = []
for step in range(8):
    loss = objective(inputs, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(losses)
