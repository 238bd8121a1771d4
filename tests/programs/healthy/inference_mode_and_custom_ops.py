"""A dispatch mode loses the conjugate bit and autocast inside composite and custom ops, and gives wrong values."""

import torch
import torch.nn.functional as F
from _digest import digest
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.1), nn.Linear(8, 4)).eval()
x = torch.randn(3, 5, 8)
with torch.inference_mode():
    y = model(x)
    print("mlp", digest(y))
    y.add_(1)
    print("cross entropy", F.cross_entropy(y.flatten(0, 1), torch.zeros(15).long()).item())
    print("attention", digest(F.scaled_dot_product_attention(x, x, x, is_causal=True)))
    z = torch.randn(4, 4, dtype=torch.cfloat)
    print("adjoint", digest(z.mH @ z))
    print("hfft", digest(torch.fft.hfft(z)))
    print("vecdot", digest(torch.linalg.vecdot(z, z)))
    print("pinv", digest(torch.linalg.pinv(z)))
    with torch.autocast("cpu"):
        print("autocast", digest(model(x)), model(x).dtype)


@torch.library.custom_op("example::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) ** 2)


@torch.library.custom_op("example::squared_length", mutates_args=())
def squared_length(z: torch.Tensor) -> torch.Tensor:
    return (z.conj() * z).sum()


@torch.library.custom_op("example::matrix_square", mutates_args=())
def matrix_square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


def keep_input(ctx, inputs, output):
    ctx.x = inputs[0]


square.register_autograd(lambda ctx, grad: grad * 2 * ctx.x, setup_context=keep_input)
x = torch.randn(4, requires_grad=True)
square(x).sum().backward()
print("custom derivative", digest(x.grad))
print("conjugate inside", squared_length(torch.tensor([1 + 2j, 3j])).item())
with torch.autocast("cpu"):
    print("autocast inside", matrix_square(torch.randn(3, 3)).dtype)
