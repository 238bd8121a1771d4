"""Left padding plus the causal mask leaves the first query rows with only -inf scores, and softmax of such a row is
NaN.

After pytorch/pytorch#41508.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
V, D, T, PAD = 30, 16, 8, 0


class TinyLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(V, D)
        self.qkv = nn.Linear(D, 3 * D)
        self.head = nn.Linear(D, V)
        self.register_buffer("causal", torch.full((T, T), float("-inf")).triu(1))  # decoy

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.transpose(1, 2) / D**0.5 + self.causal
        scores = scores.masked_fill((ids == PAD)[:, None, :], float("-inf"))  # related
        weights = scores.softmax(dim=-1)  # origin
        return self.head(x + weights @ v)


def collate(seqs):
    return torch.stack([F.pad(s, (T + 1 - len(s), 0), value=PAD) for s in seqs])


lengths = [T + 1] * 22 + [6] + [T + 1] * 9
corpus = [torch.randint(1, V, (n,)) for n in lengths]
model = TinyLM()
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step in range(8):
    batch = collate(corpus[4 * step : 4 * step + 4])
    logits = model(batch[:, :-1])
    loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), ignore_index=PAD)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
