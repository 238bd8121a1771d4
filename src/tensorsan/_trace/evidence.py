"""The operands at an output's first bad index, as in "0 / 0 at [3, 3]"."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsan._report import Damage
from tensorsan._trace.damage import damage_of
from tensorsan._trace.inspector import Inspector
from tensorsan._trace.ops import Rule


class ArrayInspector(Inspector):
    """For operands that NumPy can read."""

    def __init__(self, rule: Rule, operands: Sequence[Any], results: Sequence[Any]) -> None:
        self._rule, self._operands, self._results = rule, operands, results

    def evidence(self, position: int, index: tuple[int, ...]) -> str | None:
        if not self._rule.elementwise or not self._operands:
            return None
        try:
            numbers = [np.broadcast_to(each, self._results[position].shape)[index].item() for each in self._operands]
        except ValueError:
            return None
        return phrase(self._rule, [number_text(number) for number in numbers], index)

    def damage(self, position: int) -> Damage | None:
        return damage_of(np.asarray(self._results[position]))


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
