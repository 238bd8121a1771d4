"""What tensors show while they are at hand: the operands, as in "0 / 0 at [3, 3]", and where the bad values lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tensorsan._origin.damage import damage_of
from tensorsan._origin.evidence import number_text, phrase
from tensorsan._origin.ops import Rule
from tensorsan._origin.tape import Value
from tensorsan._pytorch.private import dense_parts, unobserved
from tensorsan._pytorch.storages import values_in
from tensorsan._report import Damage


def operands_at(rule: Rule, operands: Sequence[Any], overwritten: Sequence[Any], output: Value) -> str | None:
    index = output.sample().first_bad
    if not rule.elementwise or index is None:
        return None
    numbers = []
    for operand in operands:
        if isinstance(operand, torch.Tensor):
            gone = any(operand is tensor for tensor in overwritten)
            if (number := "(overwritten)" if gone else _element(operand, index, output)) is None:
                return None
            numbers.append(number)
        elif isinstance(operand, int | float | complex):
            numbers.append(number_text(operand))
    if not numbers or numbers == ["(overwritten)"]:
        return None
    return phrase(rule, numbers, index)


def _element(tensor: torch.Tensor, index: tuple[int, ...], output: Value) -> str | None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.dim() > len(index):
        return None
    ends = zip(index[len(index) - tensor.dim() :], output.shape[len(index) - tensor.dim() :], tensor.shape, strict=True)
    own = [position if length == full else 0 if length == 1 else None for position, full, length in ends]
    if None in own:
        return None
    with unobserved(), torch.no_grad():
        return number_text(tensor[tuple(own)].item())


def damage_in(tensors: Sequence[torch.Tensor], output: Value) -> Damage | None:
    """The grid of whichever of an op's output tensors holds the value."""
    for tensor in tensors:
        for part in dense_parts(tensor) or ():
            if part.shape == output.shape and output in values_in(part.untyped_storage()):
                return damage_of_tensor(part)
    return None


def damage_of_tensor(tensor: torch.Tensor) -> Damage | None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    with unobserved(), torch.no_grad():
        return damage_of(tensor, _is_finite)


def _is_finite(block: torch.Tensor) -> Any:
    # The narrowest formats have no test of their own.
    return (block.float() if block.element_size() == 1 else block).isfinite().cpu().numpy()
