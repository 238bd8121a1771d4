"""Tells from an optimizer's gradients that its step cannot make a weight non-finite, so that it need not be waited for.

The weights are counted in any case. A step that is not waited for is judged a few ops later.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch.storage_records import Records

_ADAMS = torch.optim.Adam, torch.optim.AdamW
_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
_DTYPE = attrgetter("dtype")
_WIDE = {torch.float32, torch.bfloat16, torch.float64}
# An update is at most the gradient / eps, times what the moments add up. With these limits that stays below 1e36.
_LARGEST, _LEAST_EPS = 1e15, 1e-15


class SafeUpdates:
    """Of one optimizer, from step to step."""

    def __init__(self) -> None:
        self.largest_weight = math.inf
        self._moments: Sequence[int | None] | None = None
        """Their versions after the last step."""
        self._kept_its_moments = False

    def begin(self, optimizer: torch.optim.Optimizer, records: Records) -> None:
        """Moments that the program has loaded or written to may hold anything."""
        moments, self._moments = self._moments, None
        self._kept_its_moments = moments is not None and all(moments) and moments == _versions(optimizer, records)

    def end(self, optimizer: torch.optim.Optimizer, weights: Sequence[Tensor], records: Records) -> bool:
        """Whether the step is safe if its gradients `allow` that."""
        if type(optimizer) not in _ADAMS:
            return False
        self._moments = _versions(optimizer, records)
        return self._kept_its_moments and is_safe_adam(optimizer, weights)

    def allow(self, largest_gradient: float) -> bool:
        return is_bounded(largest_gradient, self.largest_weight)


def is_safe_adam(optimizer: torch.optim.Optimizer, weights: Sequence[Tensor]) -> bool:
    """Whether its step from sound moments gives finite weights, as long as they and the gradients are bounded."""
    is_wide = type(optimizer) in _ADAMS and _WIDE.issuperset(map(_DTYPE, weights))
    return is_wide and all(map(_has_usual_settings, optimizer.param_groups))


def is_bounded(largest_gradient: float, largest_weight: float) -> bool:
    return largest_gradient < _LARGEST and largest_weight < _LARGEST


def _versions(optimizer: torch.optim.Optimizer, records: Records) -> Sequence[int | None]:
    return records.serials([state[name] for state in optimizer.state.values() for name in _MOMENTS if name in state])


def _has_usual_settings(group: dict[str, Any]) -> bool:
    rate, eps, decay, betas = group["lr"], group["eps"], group["weight_decay"], group["betas"]
    if not all(isinstance(each, int | float) for each in (rate, eps, decay, *betas)):
        return False
    return bool(0 <= rate <= 1 and 0 <= decay <= 1 and eps >= _LEAST_EPS and all(0 <= each < 1 for each in betas))
