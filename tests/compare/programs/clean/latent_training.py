import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(368)
rng = np.random.default_rng(3)
embed, encode, decode = nn.Embedding(50, 12, sparse=True), nn.Linear(12, 8), nn.Linear(4, 50)
optimizer = torch.optim.SGD([*encode.parameters(), *decode.parameters()], lr=0.1)
losses = []
for step in range(12):
    tokens = torch.from_numpy(rng.integers(50, size=32))
    mean, log_variance = encode(embed(tokens)).chunk(2, -1)
    latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
    loss = F.cross_entropy(decode(latent), tokens) + 0.1 * (mean.square() + log_variance.exp() - log_variance).mean()
    optimizer.zero_grad()
    embed.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        embed.weight.add_(embed.weight.grad, alpha=-0.1)
    losses.append(loss.item())
print(losses)
