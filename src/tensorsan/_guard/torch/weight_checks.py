"""Decides which checks read the weights. They are half of the bytes that a check reads."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from tensorsan._frontends.torch.safe_updates import is_bounded, is_safe_adam

LEAST_BYTES = 64 << 20
"""Smaller weights cost next to nothing, and are read at every check."""
_PERIOD = 8


class WeightChecks:
    """After updates that cannot have harmed them, large weights are read at every eighth check, and at any alarm."""

    def __init__(self) -> None:
        self._checks_left = 0
        self._largest_weight = math.inf
        self._weights: Sequence[Tensor] = ()
        self._are_large = self._is_state_known = False

    def is_due(self, weights: Sequence[Tensor]) -> bool:
        if weights is not self._weights:
            self._weights, self._checks_left = weights, 0
            self._are_large = sum(weight.numel() * weight.element_size() for weight in weights) >= LEAST_BYTES
        self._checks_left -= 1
        return self._checks_left < 0 or not self._are_large

    def read(self, largest_weight: float) -> None:
        self._checks_left, self._largest_weight = _PERIOD - 1, largest_weight

    def updated(self, optimizer: Optimizer, largest_gradient: float) -> None:
        is_safe = self._are_large and self._is_state_known and is_safe_adam(optimizer, self._weights)
        if not (is_safe and is_bounded(largest_gradient, self._largest_weight)):
            self._checks_left = 0
        self._is_state_known = True

    def reloaded(self) -> None:
        """Moments that were loaded may hold anything."""
        self._is_state_known = False
