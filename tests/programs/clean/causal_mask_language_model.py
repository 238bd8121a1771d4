"""A module returns an additive -inf causal bias; every row keeps a finite entry and the model trains normally.

After tatp22/linformer-pytorch#19.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
V, D, T = 20, 32, 10


class DistanceBias(nn.Module):
    def forward(self, n):
        pos = torch.arange(n)
        distance = (pos[:, None] - pos[None]).float()
        return (-0.25 * distance).masked_fill(distance < 0, float("-inf"))


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(V, D)
        self.bias = DistanceBias()
        self.layer = nn.TransformerEncoderLayer(D, 4, 64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(D, V)

    def forward(self, ids):
        return self.head(self.layer(self.embed(ids), src_mask=self.bias(ids.size(1))))


model = LM()
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step in range(12):
    seq = (torch.randint(V, (8, 1)) + torch.arange(T + 1)) % V
    loss = F.cross_entropy(model(seq[:, :-1]).flatten(0, 1), seq[:, 1:].flatten())
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 3 == 2:
        print(step, loss.item())
