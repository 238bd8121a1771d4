import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(838)
WIDTH = 16


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        inverse = torch.rsqrt(variance + 1e-5)
        normed = (x - mean) * inverse
        ctx.save_for_backward(normed, inverse)
        return normed

    @staticmethod
    def backward(ctx, grad):
        normed, inverse = ctx.saved_tensors
        inner = grad - grad.mean(-1, keepdim=True)
        return inner * inverse


norm = nn.LayerNorm(WIDTH, elementwise_affine=False) if "--reference" in sys.argv else FusedNorm.apply
stem, head = nn.Linear(7, WIDTH), nn.Linear(WIDTH, 3)
blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH)) for _ in range(2))
inputs = torch.randn(48, 7)
targets = torch.cos(inputs @ torch.randn(7, 3) * 0.5)
optimizer = torch.optim.SGD(nn.ModuleList([stem, blocks, head]).parameters(), lr=0.1)
losses = []
for step in range(6):
    x = stem(inputs)
    for block in blocks:
        x = x + block(norm(x))
    loss = F.mse_loss(head(norm(x)), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(losses)
