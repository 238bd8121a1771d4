"""Runs the ops on a quantization's codes with shadows that are not rounded, and so are floats whatever the dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.plans import Plan, values_of
from tensorsan._frontends.torch.results import wide_ops
from tensorsan._frontends.torch.results.formats import is_inexact
from tensorsan._frontends.torch.results.memory import Memories, is_plain
from tensorsan._frontends.torch.results.shadows import Shadows
from tensorsan._trace.ops import Role
from tensorsan._trace.unrounding import Unrounding
from tensorsan._views.pytrees import flatten

_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "aten._int_mm": torch.mm,
    "aten._weight_int8pack_mm": lambda x, codes, scales: x @ codes.T * scales,
}
"""Of the kernels that take only integers."""
DYNAMIC_LAYERS = "quantized.linear_dynamic", "quantized.linear_relu_dynamic"


class PackedWeights:
    """Opens the objects in which the dynamic layers of `torch.ao` keep their weights."""

    def __init__(self) -> None:
        self._opened: dict[int, tuple[Any, list[Tensor]]] = {}

    def of(self, packed: Any) -> list[Tensor]:
        """The codes, their scales and zero points as columns, and the bias if there is one."""
        if hash(packed) not in self._opened:
            weight, bias = torch.ops.quantized.linear_unpack(packed)
            if weight.qscheme() is torch.per_tensor_affine:
                factors = torch.tensor(weight.q_scale(), dtype=torch.float64), torch.tensor(weight.q_zero_point())
            else:
                factors = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
            parts = [weight.int_repr(), *(each.reshape(-1, 1) for each in factors)]
            # Its hash is its address, so it must stay alive.
            self._opened[hash(packed)] = packed, parts if bias is None else [*parts, bias.detach()]
        return self._opened[hash(packed)][1]


class CodeOps:
    def __init__(self, unrounding: Unrounding, shadows: Shadows, memories: Memories, packed: PackedWeights) -> None:
        self._unrounding, self._shadows, self._memories, self._packed = unrounding, shadows, memories, packed

    def run(self, plan: Plan, args: Any, kwargs: Any, at: At) -> list[Any] | None:
        """The op's result in a list, or None if it is left to the usual shadows."""
        if plan.name in DYNAMIC_LAYERS:
            return [self._dynamic_layer(plan, args, kwargs)]
        tensors = list(filter(is_plain, flatten((args, kwargs))))
        if not tensors or plan.rule.role is Role.ZEROS:
            return None
        first, unrounding = tensors[0], self._unrounding
        is_elementwise = plan.rule.name not in ("max", "min")
        skips = is_elementwise and unrounding.skips(plan.name, at, self._memories.of(first).result, tuple(first.shape))
        if not (skips or any(map(self._has_fractions, tensors)) or self._casts_codes(plan, tensors, kwargs)):
            return None
        written = list(filter(is_plain, values_of(plan.writes, args, kwargs)))
        before = _span(first) if skips else None
        wide = self._wide(first, written) if skips else self._on_shadows(plan, args, kwargs, written)
        result = wide_ops.call(plan, args, kwargs)
        if plan.rule.role is Role.READ and not isinstance(result, Tensor):
            return [result]
        fits = isinstance(wide, Tensor) and is_plain(result) and wide.shape == result.shape
        if not fits or result.dtype is torch.bool or (plan.rule.casts and _wraps(tensors[-1], result)):
            unrounding.give_up()
        elif not written:
            self._shadows.give(result, [wide], torch.float64)
        elif skips:
            self._wide(result, written).copy_(wide)
        if before and fits:
            unrounding.note_skipped(before, _span(result))
        return [result]

    def _dynamic_layer(self, plan: Plan, args: Any, kwargs: Any) -> Tensor:
        x, codes, scale, zero, *bias = (self._wide(each, []) for each in (args[0], *self._packed.of(args[1])))
        wide = x @ ((codes - zero) * scale).T + sum(bias)
        result: Tensor = wide_ops.call(plan, args, kwargs)
        self._shadows.give(result, [wide.relu() if "relu" in plan.name else wide])
        return result

    def has_undone(self, plan: Plan, result: int, operands: list[Tensor]) -> bool:
        """Whether the rounding that this result makes, or reads, is not in its shadow."""
        codes = [each for each in operands if each.dtype in (torch.int8, torch.uint8)]
        if plan.name in DYNAMIC_LAYERS or self._unrounding.holds_codes(result):
            return True
        # Beside codes that have fractions, the others are zero points.
        return any(map(self._has_fractions, codes)) or (bool(codes) and not any(each.any() for each in codes))

    def _has_fractions(self, tensor: Tensor) -> bool:
        wide = None if is_inexact(tensor.dtype) else self._shadows.wide_of(tensor)
        return wide is not None and wide.is_floating_point()

    def _casts_codes(self, plan: Plan, tensors: list[Tensor], kwargs: Any) -> bool:
        to_integers = plan.rule.casts and not is_inexact(kwargs.get("dtype") or tensors[0].dtype)
        return to_integers and self._unrounding.holds_codes(self._memories.of(tensors[-1]).result)

    def _on_shadows(self, plan: Plan, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        def wide(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return list(map(wide, item))
            if isinstance(item, torch.dtype):
                return torch.float64
            return self._wide(item, written) if is_plain(item) else item

        try:
            if formula := _FORMULAS.get(plan.name):
                return formula(*wide(args))
            return wide_ops.call(plan, wide(args), {name: wide(item) for name, item in kwargs.items()})
        except torch.OutOfMemoryError:
            raise
        except Exception:  # it works on the codes' bits, or takes them as indices
            return None

    def _wide(self, tensor: Tensor, written: list[Tensor]) -> Tensor:
        if any(tensor is each for each in written):
            return self._shadows.writable(tensor, torch.float64)[0]
        found = self._shadows.wide_of(tensor)
        found = tensor if found is None else found
        # Indices and masks stay as they are.
        return found if found.dtype in (torch.int64, torch.bool) else found.double()


def _span(values: Tensor) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if values.numel() else (0.0, 0.0)


def _wraps(source: Tensor, cast: Tensor) -> bool:
    return not is_inexact(cast.dtype) and bool((source.double() != cast.double()).any())
