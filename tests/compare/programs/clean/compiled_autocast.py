import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(557)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(16, 64), nn.Linear(32, 16), nn.Linear(16, 3)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.head(F.layer_norm(x + self.down(gate * gate.sigmoid() * value), (16,)))


model = torch.compile(Net())
inputs = torch.randn(40, 16)
targets = torch.tanh(inputs[:, :3] * inputs[:, 3:6])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
losses = []
for step in range(8):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        predictions = model(inputs)
    loss = F.mse_loss(predictions.float(), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(losses)
