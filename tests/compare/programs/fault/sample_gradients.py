import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(440)
model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 2))
inputs = torch.rand(600, 6) + 0.5
targets = 2 + 0.2 * inputs[:, :2]
parameters = list(model.parameters())
sizes = [p.numel() for p in parameters]
optimizer = torch.optim.SGD(parameters, lr=0.02)
for step in range(2):
    bucket = torch.zeros(sum(sizes), dtype=torch.bfloat16)
    for x, y in zip(inputs, targets):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            prediction = model(x)
        grads = torch.autograd.grad(F.mse_loss(prediction.float(), y), parameters)
        bucket += torch.cat([g.flatten() for g in grads])
    for p, part in zip(parameters, bucket.split(sizes)):
        p.grad = part.float().view_as(p) / len(inputs)
    optimizer.step()
with torch.no_grad():
    outputs = model(inputs[:12])
print(outputs)
