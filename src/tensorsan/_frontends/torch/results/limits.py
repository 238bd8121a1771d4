"""Widens the constants that a program takes from its format, such as `torch.finfo(x.dtype).max` in a clamp.

In a wider format the same code would have other ones, so a shadow that kept them would share the program's fault.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch.plans import Plan

_LARGEST = [torch.finfo(each).max for each in (torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)]
_NEAR_LARGEST = 0.98
"""Programs leave a margin, as T5 leaves 1,000."""
_WIDE = torch.finfo(torch.float32)
_SMALL = {
    dtype: {info.eps: _WIDE.eps, info.tiny: _WIDE.tiny, 1 - info.eps: 1 - _WIDE.eps}
    for dtype in (torch.float16, torch.bfloat16)
    if (info := torch.finfo(dtype))
}


def with_wide_limits(plan: Plan, args: Any, kwargs: Any, dtypes: set[torch.dtype]) -> tuple[Any, Any]:
    """Returns the very same objects if there is none. `dtypes` are those in which the program has computed so far."""
    if not (plan.rule.clamps or plan.rule.floors):
        return args, kwargs

    def widened(item: Any) -> Any:
        is_bound = plan.rule.clamps and isinstance(item, Tensor) and item.dim() == 0
        if not (is_bound or type(item) in (int, float)):
            return item
        number = float(item)
        if plan.rule.clamps and any(_NEAR_LARGEST * each <= abs(number) <= each for each in _LARGEST):
            wide = math.copysign(_WIDE.max, number)
        elif (
            wide := next((_SMALL[each][number] for each in dtypes & _SMALL.keys() if number in _SMALL[each]), 0)
        ) == 0:
            return item
        return torch.tensor(wide, dtype=torch.float32, device=item.device) if is_bound else wide

    if not isinstance(args[0], Tensor) or not args[0].is_floating_point():
        return args, kwargs
    new = (args[0], *map(widened, args[1:])), {name: widened(item) for name, item in kwargs.items()}
    is_same = all(map(operator.is_, (*new[0], *new[1].values()), (*args, *kwargs.values())))
    return (args, kwargs) if is_same else new
