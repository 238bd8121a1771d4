"""Hessians and the second derivative of abs make ZeroTensors, which have no memory to count."""

import torch
from _digest import digest
from torch.autograd import forward_ad
from torch.func import functionalize, grad, hessian, jacrev, jvp, vmap

torch.manual_seed(0)


def energy(x):
    return (x.sin() * x).sum()


def printing_sum(x):
    repr(x)
    return x.sum()


x = torch.randn(3, 4)
print("vmap", digest(vmap(grad(energy))(x)))
print("jvp", digest(*jvp(energy, (x,), (x,))))
print("hessian", digest(hessian(energy)(x), jacrev(energy)(x)))
print("functionalize", digest(functionalize(lambda x: x.clone().add_(1))(x)))
print("repr inside", digest(vmap(grad(printing_sum))(x)))
with forward_ad.dual_level():
    print("dual", digest(forward_ad.unpack_dual(forward_ad.make_dual(x, x) * x).tangent))

w = x.clone().requires_grad_()
(slope,) = torch.autograd.grad(energy(w), w, create_graph=True)
slope.square().sum().backward()
print("double backward", digest(w.grad))

w = torch.tensor([1.0, -2.0], requires_grad=True)
(slope,) = torch.autograd.grad(w.abs().pow(3).sum(), w, create_graph=True)
slope.sum().backward()
print("double backward of abs", w.grad.tolist())
