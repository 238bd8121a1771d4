"""In fp16 both the squared gradient and eps=1e-8 round to zero, so Adam divides by zero although loss and gradients
are finite.

After pytorch/pytorch#147437.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 16)
        self.out = nn.Linear(16, 5)

    def forward(self, ids):
        tokens = self.embed(ids)
        pooled = tokens.masked_fill((ids == 0)[..., None], float("-inf")).amax(1)  # decoy
        return self.out(pooled)


model = Tagger().half()
opt = torch.optim.Adam(model.parameters(), lr=1e-3)  # related
for step in range(4):
    ids = torch.randint(1, 100, (8, 10))
    ids[::2, 7:] = 0
    loss = F.cross_entropy(model(ids).float(), ids[:, 0] % 5)
    opt.zero_grad()
    loss.backward()
    opt.step()  # origin
    print(step, loss.item())
