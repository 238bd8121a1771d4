"""`where` discards the overflowing branch but not its derivative. There is no optimizer; the update is by hand."""

import torch

torch.manual_seed(0)


def softplus(x):
    small = torch.log1p(torch.exp(x))  # origin
    return torch.where(x > 20, x, small)  # related


weight = torch.ones(3, requires_grad=True)
for step in range(4):
    x = torch.rand(8, 3) * (100 if step == 2 else 1)
    loss = (softplus(x @ weight) - x.sum(1)).square().mean()
    (gradient,) = torch.autograd.grad(loss, weight)
    with torch.no_grad():
        weight -= 1e-4 * gradient
    print(step, loss.item())
