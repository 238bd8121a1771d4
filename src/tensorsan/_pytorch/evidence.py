"""The operands at an output's first bad index, as in "0 / 0 at [3, 3]"."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tensorsan._origin.ops import Rule
from tensorsan._origin.tape import Value
from tensorsan._pytorch.private import unobserved


def operands_at(rule: Rule, operands: Sequence[Any], overwritten: Sequence[Any], output: Value) -> str | None:
    index = output.sample().first_bad
    if not rule.elementwise or index is None:
        return None
    numbers = []
    for operand in operands:
        if isinstance(operand, torch.Tensor):
            gone = any(operand is tensor for tensor in overwritten)
            numbers.append("(overwritten)" if gone else _element(operand, index, output))
        elif isinstance(operand, int | float | complex):
            numbers.append(_text(operand))
    if not numbers or None in numbers or numbers == ["(overwritten)"]:
        return None
    where = f" at {list(index)}" if index else ""
    if rule.casts:
        return f"it was {numbers[-1]}{where}"
    if rule.name == "addcdiv" and len(numbers) > 2:
        return f"{numbers[1]} / {numbers[2]}{where}"
    if rule.symbol and len(numbers) == 2:
        return f"{numbers[0]} {rule.symbol} {numbers[1]}{where}"
    return f"{rule.name}({', '.join(map(str, numbers))}){where}"


def _element(tensor: torch.Tensor, index: tuple[int, ...], output: Value) -> str | None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.dim() > len(index):
        return None
    ends = zip(index[len(index) - tensor.dim() :], output.shape[len(index) - tensor.dim() :], tensor.shape, strict=True)
    own = [position if length == full else 0 if length == 1 else None for position, full, length in ends]
    if None in own:
        return None
    with unobserved(), torch.no_grad():
        return _text(tensor[tuple(own)].item())


def _text(number: complex) -> str:
    return f"{number + 0:.6g}".replace("nan", "NaN").replace("inf", "Inf")
