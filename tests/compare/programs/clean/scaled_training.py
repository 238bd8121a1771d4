import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(811)
model = nn.Sequential(nn.Linear(12, 48), nn.SiLU(), nn.LayerNorm(48), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 3))
inputs = torch.randn(64, 12)
targets = torch.tanh(inputs @ torch.randn(12, 3) * 0.4)
optimizer = torch.optim.SGD(model.parameters(), lr=500.0, momentum=0.8)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=8)
losses = []
for step in range(20):
    with torch.autocast("cpu", dtype=torch.float16):
        predictions = model(inputs)
    loss = F.mse_loss(predictions.float(), targets) * 1e-4
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1e-4)
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(losses)
