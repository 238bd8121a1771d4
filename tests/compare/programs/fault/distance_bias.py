import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(331)
WIDTH, HEADS, START, LENGTH = 32, 4, 1500, 28


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, bias):
        q, k, v = self.qkv(F.layer_norm(x, (WIDTH,))).unflatten(-1, (3, HEADS, 8)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT / 8**0.5 + bias).softmax(-1)
        self.drift = weights.sum(-1) - 1
        return x + self.out((weights @ v).transpose(1, 2).flatten(2))


embed, head = nn.Embedding(50, WIDTH).to(torch.bfloat16), nn.Linear(WIDTH, 12).to(torch.bfloat16)
blocks = nn.ModuleList(Block() for _ in range(3)).to(torch.bfloat16)
slopes = 2.0 ** -torch.arange(HEADS)[:, None, None]
with torch.no_grad():
    x = embed(torch.randint(50, (2, LENGTH)))
    positions = torch.arange(START, START + LENGTH).to(x.dtype)
    gaps = (positions[:, None] - positions).abs()
    bias = (-slopes * gaps).to(x.dtype)
    for block in blocks:
        x = block(x, bias)
    logits = head(x)
print(logits)
