import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(362)
ITEMS, WIDTH = 3000, 12


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.dense = nn.Embedding(ITEMS, WIDTH), nn.Linear(4, WIDTH)
        self.top = nn.Sequential(nn.Linear(2 * WIDTH + 1, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, rows):
        dtype = self.dense.weight.dtype
        rows = rows.to(dtype)
        item = self.items(rows[:, 0].long())
        context = torch.tanh(self.dense(rows[:, 1:].to(dtype)))
        unit = F.normalize(context, dim=-1)
        across = item - (item * unit).sum(-1, keepdim=True) * unit
        overlap = (across * unit).sum(-1, keepdim=True)
        return self.top(torch.cat([across, context, overlap], -1))


model = Ranker().eval().to(torch.float16)
rows = torch.cat([torch.randint(ITEMS, (64, 1)).float(), torch.randn(64, 4)], 1)
with torch.no_grad():
    scores = model(rows)
print(scores)
