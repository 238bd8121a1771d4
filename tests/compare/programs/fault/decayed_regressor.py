import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(725)


class LightAdam(torch.optim.Optimizer):
    def __init__(self, parameters, lr, weight_decay):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        lr, decay = self.defaults["lr"], self.defaults["weight_decay"]
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            grad = p.grad + decay * p
            state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * grad
            state["square"] = 0.999 * state.get("square", 0) + 0.001 * grad * grad
            spread = (state["square"] / (1 - 0.999**self.count)).sqrt() + 1e-8
            p -= lr / (1 - 0.9**self.count) * state["mean"] / spread


model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))
inputs = torch.randn(64, 8)
targets = torch.sin(inputs @ torch.randn(8, 2))
kind = torch.optim.AdamW if "--reference" in sys.argv else LightAdam
optimizer = kind(model.parameters(), lr=3e-3, weight_decay=0.02)
losses = []
for step in range(12):
    loss = F.mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(losses)
