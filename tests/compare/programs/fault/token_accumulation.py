import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(141)
VOCAB, WIDTH, LENGTH = 30, 24, 12
model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, VOCAB))
optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
losses = []
for step in range(5):
    tokens = torch.randint(VOCAB, (8, LENGTH))
    padding = torch.arange(LENGTH) >= torch.randint(2, LENGTH + 1, (8, 1))
    labels = ((tokens * 7 + 3) % VOCAB).masked_fill(padding, -100)
    optimizer.zero_grad()
    if "--reference" in sys.argv:
        total = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
        total.backward()
    else:
        total = 0.0
        for given, wanted in zip(tokens.chunk(4), labels.chunk(4)):
            summed = F.cross_entropy(model(given).flatten(0, 1), wanted.flatten(), reduction="sum")
            loss = summed / (wanted != -100).sum() / 4
            loss.backward()
            total = total + loss.detach()
    optimizer.step()
    losses.append(total.item())
print(losses)
