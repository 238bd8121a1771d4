"""The quickest way to call an op.

`torch.ops` parses its arguments by the op's schema at each call, and takes twice as long as the generated binding of
the same op. These ops' bindings take just the same arguments, and go straight to the dispatcher.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorsan._frontends.torch import private

_OPS = """add.Tensor sub.Tensor mul.Tensor pow.Tensor_Scalar neg rsqrt tanh sigmoid relu mm bmm addmm sum.dim_IntList
    mean.dim cat clone native_dropout native_layer_norm view t transpose.int permute unsqueeze detach"""
BINDINGS = {f"aten::{op}": private.binding_of(op.partition(".")[0]) for op in _OPS.split()}


def caller_of(func: Any) -> Callable[..., Any]:
    return BINDINGS.get(func.name()) or private.kernel_of(func)
