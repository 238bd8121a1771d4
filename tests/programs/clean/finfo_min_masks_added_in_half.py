"""Two masks of float16's lowest value add up to -Inf, as do low scores and one mask. Softmax gives all of them 0."""

import torch

torch.manual_seed(0)
LOWEST = torch.finfo(torch.float16).min
causal = torch.full((6, 6), LOWEST, dtype=torch.float16).triu(1)
real = (torch.arange(6) < torch.tensor([[6], [3]])).half()
mask = causal + ((1 - real) * LOWEST)[:, None, :]
q, k, v = (3 * torch.randn(3, 2, 6, 16)).half()
weights = (q @ k.transpose(1, 2) + mask).softmax(-1)
print((weights @ v).float().mean().item(), weights[1, -1].tolist())
