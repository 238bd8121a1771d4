import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(606)
WIDTH = 16


class Monitor(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv1d(4, WIDTH, 5), nn.Linear(WIDTH, 3)
        self.mix = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = x.square().mean(-1, keepdim=True) - mean.square()
        x = (x - mean) * torch.rsqrt(variance.clamp_min(1e-3))
        x = F.gelu(self.stem(x))
        x = x + F.gelu(self.mix(x))
        focus = (x * 2).softmax(-1)
        self.leak = focus.sum(-1) - 1
        return self.head((focus * x).sum(-1))


model = Monitor().eval().to(torch.float16)
swing = torch.randint(-6, 7, (12, 4, 32)) / 4
readings = (torch.randint(20, 31, (12, 4, 1)) + torch.cat([swing, -swing.flip(-1)], -1)).to(torch.float16)
with torch.no_grad():
    scores = model(readings)
print(scores)
