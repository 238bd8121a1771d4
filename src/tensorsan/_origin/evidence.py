"""The operands at an output's first bad index, as in "0 / 0 at [3, 3]"."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsan._origin.ops import Rule
from tensorsan._origin.tape import Value


def operands_at(rule: Rule, operands: Sequence[Any], output: Value) -> str | None:
    """For operands that NumPy can read, and that broadcast to the output."""
    index = output.sample().first_bad
    if not rule.elementwise or index is None or not operands:
        return None
    try:
        numbers = [np.broadcast_to(operand, tuple(output.shape))[index].item() for operand in operands]
    except ValueError:
        return None
    return phrase(rule, [number_text(number) for number in numbers], index)


def phrase(rule: Rule, numbers: Sequence[str], index: tuple[int, ...]) -> str:
    where = f" at {list(index)}" if index else ""
    if rule.casts:
        return f"it was {numbers[-1]}{where}"
    if rule.name == "addcdiv" and len(numbers) > 2:
        return f"{numbers[1]} / {numbers[2]}{where}"
    if rule.symbol and len(numbers) == 2:
        base = f"({numbers[0]})" if rule.power and numbers[0].startswith("-") else numbers[0]
        return f"{base} {rule.symbol} {numbers[1]}{where}"
    return f"{rule.name}({', '.join(numbers)}){where}"


def number_text(number: complex) -> str:
    return f"{number + 0:.6g}".replace("nan", "NaN").replace("inf", "Inf")
