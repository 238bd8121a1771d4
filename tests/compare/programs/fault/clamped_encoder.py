import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(74)
WIDTH = 32


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.up, self.down, self.gain = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH), gain

    def forward(self, x):
        return x + self.gain * self.down(F.relu(self.up(norm(x))))


def norm(x):
    squares = x.float().square().sum(-1, keepdim=True)
    squares = squares.clamp(max=torch.finfo(x.dtype).max).to(x.dtype)
    return (x * torch.rsqrt(squares / WIDTH + 1e-4)).to(x.dtype)


embed, head = nn.Embedding(70, WIDTH).to(torch.float16), nn.Linear(WIDTH, 6).to(torch.float16)
blocks = nn.Sequential(*(Block(gain) for gain in (2.0, 20.0, 240.0, 30.0))).to(torch.float16)
tokens = torch.randint(70, (3, 10))
with torch.no_grad():
    x = embed(tokens)
    distance = (torch.arange(10)[:, None] - torch.arange(10)).abs().to(x.dtype)
    x = torch.exp(-2.5 * distance) @ x
    logits = head(norm(blocks(x)))
print(logits)
