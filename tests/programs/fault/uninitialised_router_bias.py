"""The gate bias is allocated with torch.empty and never initialised (deterministic mode fills it with NaN); the
other two empty tensors are initialised.

After pytorch/torchtitan#2450.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)


class Mixture(nn.Module):
    def __init__(self, dim, n_experts):
        super().__init__()
        self.experts = nn.Parameter(torch.empty(n_experts, dim, dim))  # decoy
        self.gate_bias = nn.Parameter(torch.empty(n_experts))  # origin
        self.gate_weight = nn.Parameter(torch.empty(dim, n_experts))  # decoy
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.experts, std=0.1)
        nn.init.normal_(self.gate_weight, std=0.02)

    def forward(self, x):
        logits = x @ self.gate_weight + self.gate_bias  # origin
        gates = logits.softmax(-1)
        outputs = torch.einsum("bd,edf->bef", x, self.experts)
        return (gates[..., None] * outputs).sum(1)


model = nn.Sequential(nn.Linear(12, 16), Mixture(16, 4), nn.Linear(16, 3))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    x = torch.randn(32, 12)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
