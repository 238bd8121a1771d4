"""Under a mode foreach ops stop bumping version counters, and a held reference makes autograd copy a gradient."""

import os
import warnings

import torch
from _digest import digest
from torch import nn

torch.manual_seed(0)
for optimizer, options in [
    (torch.optim.Adam, {"fused": True}),
    (torch.optim.AdamW, {"foreach": True}),
    (torch.optim.SGD, {"fused": True, "momentum": 0.9}),
    (torch.optim.Adagrad, {"fused": True}),
]:
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    opt = optimizer(model.parameters(), lr=0.1, **options)
    for _ in range(3):
        opt.zero_grad()
        model(torch.randn(8, 4)).sin().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        opt.step()
    versions = model[0].weight._version, model[1].running_mean._version
    print(optimizer.__name__, digest(*model.state_dict().values()), versions)


class RemembersAddress(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        doubled = grad * 2
        RemembersAddress.address = doubled.data_ptr()
        return doubled


w = torch.randn(4, requires_grad=True)
RemembersAddress.apply(w).sum().backward()
print("gradient kept without a copy", w.grad.data_ptr() == RemembersAddress.address)

w = torch.randn(4, requires_grad=True)
loss = (w * w).sum()
with torch.no_grad():
    torch._foreach_mul_([w], 2.0)
for failing in (loss.backward, lambda: torch.ones(2)[torch.tensor([5])], lambda: torch.linalg.cholesky(-torch.eye(2))):
    try:
        failing()
        print("no error")
    except (RuntimeError, IndexError) as error:
        print(type(error).__name__)

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    torch.ones(1).std()
print("warned at", [os.path.basename(warning.filename) for warning in caught])
