import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(324)
WIDTH, EPS = 32, 1e-5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, EPS)
        self.gate, self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        nn.init.normal_(self.norm.weight, 1.0, 0.1)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def ported(x, state):
    power = (x * x).sum(-1, keepdim=True) / WIDTH
    h = x / (power.sqrt() + EPS)
    h = h * state["norm.weight"]
    both = h @ torch.cat([state["gate.weight"], state["up.weight"]]).T
    gate, up = (both + torch.cat([state["gate.bias"], state["up.bias"]])).chunk(2, -1)
    return x + (gate * gate.sigmoid() * up) @ state["down.weight"].T + state["down.bias"]


embed, head, blocks = nn.Embedding(64, WIDTH), nn.Linear(WIDTH, 16), [Block() for _ in range(4)]
nn.init.normal_(embed.weight, std=0.02)
with torch.no_grad():
    x = embed(torch.randint(64, (2, 10)))
    for block in blocks:
        x = block(x) if "--reference" in sys.argv else ported(x, block.state_dict())
    logits = head(x)
print(logits)
