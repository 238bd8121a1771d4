import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(708)
inputs = torch.randn(96, 1, 8, 8)
labels = (inputs[:, 0, :4].mean((1, 2)) > 0).long()
loader = DataLoader(TensorDataset(inputs, labels), batch_size=24, shuffle=True)
model = nn.Sequential(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout(0.2), nn.Flatten())
model.append(nn.Linear(216, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
losses = []
for epoch in range(3):
    for images, wanted in loader:
        noisy = torch.empty_like(images)
        noisy.normal_(0, 0.1).add_(images)
        loss = F.cross_entropy(model(noisy), wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
print(losses)
