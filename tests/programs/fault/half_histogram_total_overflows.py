"""A float16 total overflows, and dividing by it gives shares of exactly 0. Nothing printed is ever non-finite."""

import torch

torch.manual_seed(0)
energy = (torch.rand(3, 512) * torch.tensor([[10.0], [400.0], [30.0]])).half()
total = energy.sum(-1, keepdim=True)  # origin
share = energy / total  # related
gate = 1 / (1 + torch.exp(-40 * torch.randn(512).half()))  # decoy
print("shares add up to", share.float().sum(-1).tolist())
print("gated", (share * gate).float().sum(-1).tolist())
