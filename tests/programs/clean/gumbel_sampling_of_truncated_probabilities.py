"""Probabilities cut to 0 have a logarithm of -Inf, which only ever loses the argmax."""

import torch

torch.manual_seed(0)
for _ in range(5):
    probs = (4 * torch.randn(3, 20)).softmax(-1)
    probs = probs * (probs >= 0.05 * probs.amax(-1, keepdim=True))
    noise = -(-torch.rand(3, 20).clamp(min=1e-10).log()).log()
    token = (probs.log() + noise).argmax(-1)
    entropy = -torch.special.xlogy(probs, probs).sum(-1)
    print(token.tolist(), entropy.tolist(), (probs * probs.log()).nansum().item())
