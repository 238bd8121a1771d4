"""Tells from an optimizer's gradients that its step cannot make a weight non-finite, so that it need not be waited for.

The weights are counted in any case. A step that is not waited for is judged a few ops later.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

_ADAMS = torch.optim.Adam, torch.optim.AdamW
_WIDE = {torch.float32, torch.bfloat16, torch.float64}
# An update is at most the gradient / eps, times what the moments add up. With these limits that stays below 1e36.
_LARGEST, _LEAST_EPS = 1e15, 1e-15


def has_bounded_updates(optimizer: torch.optim.Optimizer, weights: Sequence[Tensor]) -> bool:
    if type(optimizer) not in _ADAMS or not {weight.dtype for weight in weights} <= _WIDE:
        return False
    for group in optimizer.param_groups:
        rate, eps, decay, betas = group["lr"], group["eps"], group["weight_decay"], group["betas"]
        if not all(isinstance(each, int | float) for each in (rate, eps, decay, *betas)):
            return False
        if not (0 <= rate <= 1 and 0 <= decay <= 1 and eps >= _LEAST_EPS and all(0 <= each < 1 for each in betas)):
            return False
    return True


def is_safe(largest_gradient: float, largest_weight: float) -> bool:
    return largest_gradient < _LARGEST and largest_weight < _LARGEST
