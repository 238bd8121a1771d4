"""Tells which results of a close look a quantization has rounded, and how coarsely."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorsan._frontends.torch.plans import Plan
from tensorsan._frontends.torch.results import quantized_ops, wide_ops
from tensorsan._frontends.torch.results.formats import is_inexact
from tensorsan._trace.results import Kind, ResultTape
from tensorsan._trace.unrounding import ROUNDINGS, is_bitwise

_BYTES = torch.int8, torch.uint8
_WORDS = torch.int16, torch.int32
_INT8_STEP, _INT4_STEP = 1 / 127, 1 / 8
_LEAST_CODES = 64


class Step(NamedTuple):
    size: float
    """Relative to the largest value; 0 unless the op rounds to integers or makes floats of a quantization's codes."""
    codes: list[Tensor]
    """Those that it makes floats of."""


class Steps:
    def __init__(self, tape: ResultTape) -> None:
        self._results = tape.results
        self._unpacked: set[int] = set()
        """The results in wider integers than bytes that come from work on bits."""

    def of(
        self, plan: Plan, args: Any, kwargs: Any, operands: list[Tensor], ids: dict[int, int], made: Tensor, result: int
    ) -> Step:
        """`ids` has the result that each operand holds."""
        unpacked = [each for each in operands if each.dtype in _WORDS and self._is_unpacked(ids[id(each)])]
        if made.dtype in _WORDS and (unpacked or is_bitwise(plan.name)):
            self._unpacked.add(result)
        if plan.rule.name in ROUNDINGS and made.numel() and is_inexact(made.dtype):
            return Step(1 / max(float(made.abs().max()), 2.0), [])
        if quantized_ops.is_fake(plan):
            given = wide_ops.named(plan, args, kwargs)
            is_values = is_inexact(made.dtype) and made.shape == args[0].shape
            return Step(is_values * 2 / max(given["quant_max"] - given["quant_min"] - 1, 4), [])
        if "int4" in plan.name or "4bit" in plan.name:
            return Step(_INT4_STEP, [])
        codes = [each for each in operands if each.dtype in _BYTES] + list(filter(_has_few_levels, unpacked))
        if is_inexact(made.dtype) and codes:
            return Step(_step_of(max(codes, key=Tensor.numel)), codes)
        return Step(_INT8_STEP if "quantize" in plan.name or made.is_quantized else 0.0, [])

    def _is_unpacked(self, result: int) -> bool:
        while self._results[result].kind is Kind.VIEW:
            result = self._results[result].parents[0]
        return result in self._unpacked


def _levels(codes: Tensor) -> int:
    return int(codes.max()) - int(codes.min()) + 1 if codes.numel() >= _LEAST_CODES else 0


def _has_few_levels(codes: Tensor) -> bool:
    return 2 < _levels(codes) <= 256


def _step_of(codes: Tensor) -> float:
    """Codes of fewer bits are kept in bytes too. Many of them span all the levels of those bits, or all but one."""
    levels = _levels(codes)
    return next((2.0 ** (1 - bits) for bits in range(2, 8) if 2**bits - levels in (0, 1)), _INT8_STEP)
