import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(376)
WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, 80, bias=False), nn.Linear(WIDTH, 80, bias=False)
        self.norm, self.down = nn.RMSNorm(WIDTH, 1e-6), nn.Linear(80, WIDTH, bias=False)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Merged(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.both = nn.Parameter(torch.cat([block.up.weight, block.gate.weight]))
        self.gain, self.down = block.norm.weight, block.down

    def forward(self, x):
        h = (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * self.gain
        gate, up = F.linear(h, self.both).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


blocks = [Block() for _ in range(4)]
if "--reference" not in sys.argv:
    blocks = [Merged(block) for block in blocks]
model = nn.Sequential(nn.Embedding(70, WIDTH), *blocks, nn.Linear(WIDTH, 20)).to(torch.bfloat16)
with torch.no_grad():
    logits = model(torch.randint(70, (2, 12)))
print(logits)
