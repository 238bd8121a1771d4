"""Runs the ops on a quantization's codes with shadows that are not rounded, and so are floats whatever the dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch.op_context import At
from tensorsan._frontends.torch.plans import Plan, values_of
from tensorsan._frontends.torch.results import quantized_ops, wide_ops
from tensorsan._frontends.torch.results.dataflow import Dataflow
from tensorsan._frontends.torch.results.formats import is_inexact
from tensorsan._frontends.torch.results.memory import Memories, fills_storage, is_plain
from tensorsan._frontends.torch.results.shadows import Shadows
from tensorsan._trace.ops import Role
from tensorsan._trace.output_values import on_host
from tensorsan._trace.unrounding import Unrounding, packs, without_rounding
from tensorsan._views.pytrees import flatten

_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "aten._int_mm": torch.mm,
    "aten._weight_int8pack_mm": lambda x, codes, scales: x @ codes.T * scales,
}
"""Of the kernels that take only integers."""


class CodeOps:
    def __init__(self, unrounding: Unrounding, shadows: Shadows, memories: Memories, dataflow: Dataflow) -> None:
        self._unrounding, self._shadows, self._memories, self._dataflow = unrounding, shadows, memories, dataflow

    def run(self, plan: Plan, args: Any, kwargs: Any, at: At, weights: list[Tensor]) -> list[Any] | None:
        """The op's result in a list, or None if it is left to the usual shadows. `weights` are its packed ones."""
        given = [item for item in flatten((args, kwargs)) if isinstance(item, Tensor)]
        tensors = list(filter(is_plain, given))
        if _makes_floats(tensors, kwargs):
            self._restore_unpacked(tensors, at)
        if quantized_ops.formula_of(plan) or any(each.is_quantized for each in given):
            return [self._quantized_op(plan, args, kwargs, given, weights)]
        if not tensors or plan.rule.role is Role.ZEROS:
            return None
        first, written = tensors[0], list(filter(is_plain, values_of(plan.writes, args, kwargs)))
        is_elementwise = plan.rule.name not in ("max", "min")
        if is_elementwise and self._unrounding.skips(plan.name, at, self._result_in(first), tuple(first.shape)):
            return [self._skip(plan, args, kwargs, first, written)]
        if self._unrounding.passes_gradients(plan.name, at[1], self._result_in(first)):
            mask = wide_ops.call(plan, args, kwargs)
            self._shadows.give(mask, [torch.ones_like(mask)])
            return [mask]
        if plan.rule.casts and not is_inexact(kwargs.get("dtype") or first.dtype):
            holds_codes = self._unrounding.holds_codes(self._result_in(tensors[-1]))
            if holds_codes or (is_inexact(tensors[-1].dtype) and self._unrounding.is_planned(at)):
                return [self._cast(plan, args, kwargs, tensors[-1], written)]
        if not any(map(self._has_fractions, tensors)):
            return None
        if packs(plan.name) or kwargs.get("rounding_mode"):
            return [self._without_shadows(plan, args, kwargs)]
        wide = self._on_shadows(plan, args, kwargs, written)
        result = wide_ops.call(plan, args, kwargs)
        if plan.rule.role is not Role.READ or isinstance(result, Tensor):
            self._give(result, wide, written)
        return [result]

    def has_undone(self, result: int, codes: list[Tensor]) -> bool:
        """Whether the rounding that this result makes, or reads in these codes, is not in its shadow."""
        # Codes without fractions are zero points if they are beside some that have, or are single or all zero.
        are_zero_points = bool(codes) and all(each.numel() == 1 or not each.any() for each in codes)
        return self._unrounding.has_undone(result) or any(map(self._has_fractions, codes)) or are_zero_points

    def _skip(self, plan: Plan, args: Any, kwargs: Any, operand: Tensor, written: list[Tensor]) -> Any:
        """The op rounds or clamps."""
        wide, before = without_rounding(plan.name, self._wide(operand, written)), _span(operand)
        if plan.rule.name == "clamp" and len(bounds := [each for each in args if type(each) in (int, float)]) == 2:
            # A zero point that was added is not known here.
            zero = wide.mean() if self._unrounding.is_shifted(self._result_in(operand)) else wide.new_zeros(())
            wide = self._unrounding.in_range(wide, zero, *bounds)
        result = wide_ops.call(plan, args, kwargs)
        if self._give(result, wide, written):
            self._unrounding.note_clamp(result.shape, before, _span(result))
            if written:
                self._wide(result, written).copy_(wide)
        return result

    def _cast(self, plan: Plan, args: Any, kwargs: Any, source: Tensor, written: list[Tensor]) -> Any:
        """To integers. It truncates a source that is not rounded yet."""
        wide, is_rounded = self._wide(source, []), self._unrounding.holds_codes(self._result_in(source))
        wide = wide if is_rounded else without_rounding("trunc", wide)
        for tensor in written:
            self._wide(tensor, written).copy_(wide)
        result = wide_ops.call(plan, args, kwargs)
        if (source.double().trunc() != result.double()).any():  # it has wrapped around
            self._unrounding.give_up()
        elif self._give(result, wide.expand(result.shape), written) and self._unrounding.may_be_packed(result.numel()):
            self._unrounding.remember(on_host(result), on_host(wide.expand(result.shape)))
        return result

    def _restore_unpacked(self, tensors: list[Tensor], at: At) -> None:
        for tensor in tensors:
            is_candidate = not is_inexact(tensor.dtype) and self._unrounding.may_be_packed(tensor.numel())
            if is_candidate and not self._has_fractions(tensor):
                self._dataflow.restore_unpacked(tensor, at)

    def _quantized_op(self, plan: Plan, args: Any, kwargs: Any, given: list[Tensor], weights: list[Tensor]) -> Any:
        """Where it has no formula, its result counts as still rounded."""
        wide = flatten([self._by_formula(plan, args, kwargs, given, weights)])
        result = self._without_shadows(plan, args, kwargs)
        made = [each for each in flatten([result]) if isinstance(each, Tensor)]
        fits = [isinstance(one, Tensor) and one.shape == other.shape for one, other in zip(wide, made, strict=False)]
        if not (fits and all(fits) and (made[0].is_quantized or quantized_ops.formula_of(plan))):
            return result
        if plan.writes and not fills_storage(made[0]):
            return result
        if not (quantized_ops.is_fake(plan) and torch.equal(made[0], given[0])):  # it may be turned off
            wide[0] = self._on_grid(plan, wide_ops.named(plan, args, kwargs), made[0], wide[0])
        if weights and made[0].is_quantized:
            self._unrounding.note_kernel(
                quantized_ops.kernel_error(plan, wide_ops.named(plan, args, kwargs), weights, made[0])
            )
        for tensor, values in zip(made, wide, strict=False):
            self._shadows.give(tensor, [values], torch.float64)
        self._unrounding.note_formula(len(fits))
        for mask in made[1:] if quantized_ops.is_fake(plan) else ():
            # It stops the gradients of what was clipped.
            self._shadows.give(mask, [torch.ones_like(mask)])
        return result

    def _on_grid(self, plan: Plan, given: dict[str, Any], real: Tensor, values: Tensor) -> Tensor:
        """The shadow of a result that the op may round: codes with fractions, or the values that they stand for."""
        if (grid := quantized_ops.grid_of(plan, given, real)) is None:
            return values
        is_float8 = real.itemsize == 1 and is_inexact(real.dtype)
        codes: Tensor = self._unrounding.codes_of(values, grid, are_integers=not is_float8)
        return (codes - grid.zero) * grid.scale if real.is_quantized or quantized_ops.is_fake(plan) else codes

    def _by_formula(self, plan: Plan, args: Any, kwargs: Any, given: list[Tensor], weights: list[Tensor]) -> Any:
        if any(each.is_quantized and self._shadows.wide_of(each) is None for each in given):
            return None
        if (formula := quantized_ops.formula_of(plan)) is None:
            is_usual = plan.name.startswith("aten.") and "quantize" not in plan.name
            return self._on_shadows(plan, args, kwargs, []) if is_usual else None
        named = {name: self._widened(item, []) for name, item in wide_ops.named(plan, args, kwargs).items()}
        return _unless_it_fails(lambda: formula(named, self._widened(weights, [])))

    def _without_shadows(self, plan: Plan, args: Any, kwargs: Any) -> Any:
        result = wide_ops.call(plan, args, kwargs)
        for tensor in values_of(plan.writes, args, kwargs):
            if is_plain(tensor) or tensor.is_quantized:
                self._shadows.drop(tensor, whole=tensor.is_quantized)
        return result

    def _give(self, result: Any, wide: Any, written: list[Tensor]) -> bool:
        """Returns whether this can be the result's shadow. One that the op wrote has it already."""
        fits = isinstance(wide, Tensor) and is_plain(result) and wide.shape == result.shape
        if not fits or result.dtype is torch.bool:
            self._unrounding.give_up()
            return False
        if not written:
            self._shadows.give(result, [wide], torch.float64)
        return True

    def _result_in(self, tensor: Tensor) -> int:
        return self._memories.of(tensor).result

    def _has_fractions(self, tensor: Tensor) -> bool:
        wide = None if is_inexact(tensor.dtype) else self._shadows.wide_of(tensor)
        return wide is not None and wide.is_floating_point()

    def _on_shadows(self, plan: Plan, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        """None if it takes the codes as indices, or has no kernel for floats."""
        args, kwargs = self._widened(args, written), {key: self._widened(item, written) for key, item in kwargs.items()}
        formula = _FORMULAS.get(plan.name)
        return _unless_it_fails(lambda: formula(*args) if formula else wide_ops.call(plan, args, kwargs))

    def _widened(self, item: Any, written: list[Tensor]) -> Any:
        if isinstance(item, list | tuple):
            return [self._widened(each, written) for each in item]
        if isinstance(item, torch.dtype):
            return torch.float64
        is_tensor = is_plain(item) or (isinstance(item, Tensor) and item.is_quantized)
        return self._wide(item, written) if is_tensor else item

    def _wide(self, tensor: Tensor, written: list[Tensor]) -> Tensor:
        if any(tensor is each for each in written):
            return self._shadows.writable(tensor, torch.float64)[0]
        found = self._shadows.wide_of(tensor)
        found = tensor if found is None else found
        # Indices and masks stay as they are.
        return found if found.dtype in (torch.int64, torch.bool) else found.double()


def _span(values: Tensor) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if values.numel() else (0.0, 0.0)


def _makes_floats(tensors: list[Tensor], kwargs: Any) -> bool:
    return any(is_inexact(each.dtype) for each in tensors) or is_inexact(kwargs.get("dtype") or torch.int8)


def _unless_it_fails(compute: Callable[[], Any]) -> Any:
    try:
        return compute()
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None
