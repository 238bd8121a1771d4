"""What PyTorch's quantized ops compute, in floats, and the grids to which they round that."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorsan._frontends.torch.plans import Plan
from tensorsan._frontends.torch.results.packed_weights import INT4_PRODUCTS, LOOKUP_PRODUCT, PARTS, RECURRENT
from tensorsan._trace.unrounding import Grid

Given = dict[str, Any]
"""An op's arguments by name, with shadows for its tensors. That of a quantized tensor has the values it stands for."""
Formula = Callable[[Given, list[Tensor]], Any]
"""It also takes the shadows of the op's packed weights."""

_FAKE = re.compile(r"(fake_quant(ize(_learnable)?)?_per_|_obs_fq_helper$)(?!.*backward)")
_QUANTIZES = re.compile(r"(aten|quantized_decomposed)\.quantize_per_(tensor|channel|token)$")
_DEQUANTIZES = re.compile(r"quantized_decomposed\.dequantize_per_(tensor|channel|token)$")
_OF_TORCH_AO = re.compile(r"(?:quantized\.|aten\.quantized_)(\w+?)(_scalar)?((?<!leaky)_relu)?(_dynamic)?(_fp16)?$")
_OF_THE_RESULT = re.compile(r"(output_|Y_)?(scale|zero_point)(_i)?$|reduce_range$")
_FLOAT_OPS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "mul", "matmul", "cat", "clamp", "sigmoid", "softmax")},
    **{name: getattr(F, name) for name in ("layer_norm", "group_norm", "hardswish", "leaky_relu", "relu6", "prelu")},
    **{name: getattr(F, name) for name in ("elu", "celu", "threshold")},
    **{f"max_pool{axes}d": getattr(torch, f"max_pool{axes}d") for axes in "123"},
    **dict.fromkeys(
        ("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"),
        lambda x, weight, bias, mean, variance, eps: F.batch_norm(x, mean, variance, weight, bias, eps=eps),
    ),
    "instance_norm": lambda x, weight, bias, eps: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
}
_LAYERS = re.compile(r"linear$|conv(_transpose)?[123]d$")


def is_fake(plan: Plan) -> bool:
    """Whether it rounds floats and gives floats."""
    return bool(_FAKE.search(plan.name))


def formula_of(plan: Plan) -> Formula | None:
    return _formula_of(plan.name)


@functools.cache
def _formula_of(name: str) -> Formula | None:
    if _FAKE.search(name) or _QUANTIZES.match(name) or name == "aten.dequantize":
        return lambda given, _: _first(given)
    if _DEQUANTIZES.match(name):
        return _dequantized
    if name in INT4_PRODUCTS:
        return _int4_product
    if name == LOOKUP_PRODUCT:
        return _lookup_product
    if name in RECURRENT:
        return functools.partial(_recurrent, RECURRENT[name])
    if name == "quantized.embedding_byte":
        return lambda given, weights: _weight(*weights)[given["indices"].long()]
    if (found := _OF_TORCH_AO.match(name)) and (found[1] in _FLOAT_OPS or _LAYERS.match(found[1])):
        return functools.partial(_of_torch_ao, found[1], bool(found[3]))
    return None


def grid_of(plan: Plan, given: Given, result: Tensor) -> Grid | None:
    """None unless the op is told a scale for its result. `given` has the real arguments, after the op has run."""
    if is_fake(plan) or (_QUANTIZES.match(plan.name) and not result.is_quantized):
        return Grid(*_factors(given, result), float(given["quant_min"]), float(given["quant_max"]))
    is_told = any(_OF_THE_RESULT.match(name) and item is not None for name, item in given.items())
    if not (is_told and result.dtype is torch.quint8 and result.qscheme() is torch.per_tensor_affine):
        return None
    scale, zero = torch.tensor([result.q_scale(), result.q_zero_point()], dtype=torch.float64)
    # With `reduce_range`, the default on x86, a calibration uses only the lower half.
    return Grid(scale, zero, 0, 127 if zero < 128 else 255)


def kernel_error(plan: Plan, given: Given, weights: list[Tensor], result: Tensor) -> float:
    """How far a static layer's result is from what its real operands give, beyond a step in each element."""
    formula = formula_of(plan)
    assert formula is not None
    real = {name: item.dequantize().double() if isinstance(item, Tensor) else item for name, item in given.items()}
    codes = formula(real, [each.double() for each in weights]) / result.q_scale() + result.q_zero_point()
    limits = torch.iinfo((got := result.int_repr()).dtype)
    codes = codes.clamp(limits.min, limits.max)
    return float(((codes - got).abs() - 1).clamp_min(0).norm() / (codes - codes.mean()).norm().clamp_min(1))


def _first(given: Given) -> Tensor:
    found: Tensor = next(iter(given.values()))
    return found


def _factors(given: Given, like: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the zero point, in shapes that broadcast."""

    def spread(name: str) -> Tensor:
        item = given.get(name, given.get(f"{name}s"))
        found = torch.as_tensor(0 if item is None else item, dtype=torch.float64, device=like.device).detach()
        if found.dim() != 1 or found.numel() == 1:
            return found
        axis: int = given.get("axis") or given.get("ch_axis") or 0
        return found.reshape(-1, *[1] * (like.dim() - 1 - axis % like.dim()))

    return spread("scale"), spread("zero_point")


def _dequantized(given: Given, _: list[Tensor]) -> Tensor:
    scale, zero = _factors(given, codes := _first(given))
    return (codes - zero) * scale


def _int4_product(given: Given, weights: list[Tensor]) -> Tensor:
    codes, scales, offsets = weights
    return _first(given) @ (codes.view(*scales.shape, -1) * scales[..., None] + offsets[..., None]).flatten(1).T


def _lookup_product(given: Given, weights: list[Tensor]) -> Tensor:
    levels, scales, *bias = weights
    return F.linear(_first(given), (levels.view(len(scales), -1) * scales[:, None]).view_as(levels), *bias)


def _weight(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return (codes - zero) * scale


def _recurrent(op: str, given: Given, weights: list[Tensor]) -> Any:
    floats: list[Tensor] = []
    for at in range(0, len(weights), 2 * PARTS):
        of_input, of_state = weights[at : at + PARTS], weights[at + PARTS : at + 2 * PARTS]
        floats += _weight(*of_input[:-1]), _weight(*of_state[:-1]), of_input[-1], of_state[-1]
    given = {name: item for name, item in given.items() if name not in ("dtype", "use_dynamic")}
    return getattr(torch, op)(*(given | {"params": floats, "has_biases": True}).values())


def _of_torch_ao(op: str, has_relu: bool, given: Given, weights: list[Tensor]) -> Tensor:
    operands = [item for name, item in given.items() if not _OF_THE_RESULT.match(name)]
    found = _FLOAT_OPS[op](*operands) if op in _FLOAT_OPS else _layer(op, *operands[:2], *weights)
    return found.relu() if has_relu else found


def _layer(op: str, x: Tensor, packed: Any, codes: Tensor, scale: Tensor, zero: Tensor, *bias: Tensor) -> Tensor:
    weight = _weight(codes, scale, zero)
    if op == "linear":
        return F.linear(x, weight, *bias)
    axes = int(op[-2])
    names = "stride", "padding", "dilation", *(("output_padding",) if "transpose" in op else ())
    # A layer with one axis is packed as one with two.
    settings = {name: getattr(packed, name)()[-axes:] for name in names}
    weight = weight.squeeze(2) if weight.dim() > axes + 2 else weight
    found: Tensor = getattr(F, op)(x, weight, *bias, groups=packed.groups(), **settings)
    return found
