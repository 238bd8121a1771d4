"""Opens the weights that quantized kernels take in layouts of their own, so that they go on the tape as codes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch.plans import Plan
from tensorsan._frontends.torch.results import wide_ops
from tensorsan._views.pytrees import flatten

INT4_PRODUCTS = "aten._weight_int4pack_mm", "aten._weight_int4pack_mm_for_cpu"
LOOKUP_PRODUCT = "bitsandbytes.gemm_4bit"
RECURRENT = {"aten.quantized_lstm": "lstm", "aten.quantized_gru": "gru"}
_OF_TORCH_AO = "quantized.linear", "quantized.conv", "quantized.embedding_byte", *RECURRENT
PARTS = 4
"""Of one weight, with its codes first. Only an op's last weight may have fewer."""


class PackedWeights:
    def __init__(self) -> None:
        self._opened: dict[object, tuple[Any, list[Tensor]]] = {}

    def of(self, plan: Plan, args: Any) -> list[Tensor]:
        """For each weight: the codes, their scales and zero points, and any bias. Nothing for other ops."""
        if plan.name in INT4_PRODUCTS:
            key = args[1].data_ptr(), args[3].data_ptr(), args[3].shape
            return self._once(key, args[1::2], lambda: _probed(plan, *args))
        if plan.name == LOOKUP_PRODUCT and all(each is None for each in args[7:]):
            # With double quantization, the scales are not those with which the codes were made.
            parts = self._once((args[1].data_ptr(), args[3].data_ptr()), args[1:4], lambda: _looked_up(*args[1:6]))
            return parts + [each for each in args[6:7] if each is not None]
        if not plan.name.startswith(_OF_TORCH_AO) or plan.name.endswith("unpack"):
            return []
        owners = (each for each in flatten(args) if isinstance(each, torch.ScriptObject))
        return [
            part for each in owners for part in self._once(hash(each), each, functools.partial(_opened, plan, each))
        ]

    def _once(self, address: object, owner: Any, opened: Callable[[], list[Tensor]]) -> list[Tensor]:
        """The owner stays alive, so that nothing else gets its address."""
        if address not in self._opened:
            self._opened[address] = owner, opened()
        return self._opened[address][1]


def unpacked_operands(plan: Plan, operands: list[Any]) -> list[Any]:
    """Of an op with packed weights: those that are no part of them."""
    return operands if plan.name.startswith(_OF_TORCH_AO) else operands[:1]


def _opened(plan: Plan, packed: Any) -> list[Tensor]:
    ops = torch.ops.quantized
    if plan.name in RECURRENT:
        kind, *_, layers = packed.__getstate__()[0]
        weights = [ops.linear_unpack(each) for each in layers] if kind.startswith("quantized_") else []
        return [part for weight, bias in weights for part in _parts(weight, _or_zeros(bias, weight))]
    if "embedding" in plan.name:
        return _parts(ops.embedding_bag_unpack(packed), None)
    return _parts(*(ops.linear_unpack(packed) if "linear" in plan.name else packed.unpack()))


def _or_zeros(bias: Tensor | None, weight: Tensor) -> Tensor:
    return torch.zeros(len(weight)) if bias is None else bias


def _parts(weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """Of a layer of `torch.ao`."""
    shape = [1] * weight.dim()
    if not weight.is_quantized:
        codes, factors = weight.half(), (torch.ones(()), torch.tensor(0))
    elif weight.qscheme() is torch.per_tensor_affine:
        codes = weight.int_repr()
        factors = torch.tensor(weight.q_scale(), dtype=torch.float64), torch.tensor(weight.q_zero_point())
    else:
        codes, shape[weight.q_per_channel_axis()] = weight.int_repr(), -1
        factors = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    parts = [codes.contiguous(), *(each.reshape(shape) for each in factors)]
    return parts if bias is None else [*parts, bias.detach()]


def _looked_up(packed: Tensor, shape: list[int], scales: Tensor, block: int, kind: str) -> list[Tensor]:
    """The codes of NF4 and FP4 stand for the levels of a table, so those levels serve as codes."""
    levels = torch.ops.bitsandbytes.dequantize_4bit(packed, torch.ones_like(scales), block, kind, shape, torch.float32)
    return [levels, scales]


def _probed(plan: Plan, x: Tensor, packed: Tensor, group: int, factors: Tensor) -> list[Tensor]:
    """The layout depends on the processor, so the kernel unpacks it, by multiplying the identity with scales of 1."""
    plain = torch.zeros_like(factors)
    plain[..., 0] = 1
    codes = wide_ops.call(plan, (torch.eye(x.shape[-1], dtype=x.dtype, device=x.device), packed, group, plain), {})
    return [each.T.clone(memory_format=torch.contiguous_format) for each in (codes.to(torch.int8), *factors.unbind(-1))]
