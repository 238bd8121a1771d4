"""Undoes an update whose optimizer has moved the weights before it calls its closure, as SAM and L-BFGS do."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from tensorsan._census import census
from tensorsan._guard.torch.private import local_part
from tensorsan._guard.torch.probe import Probe, is_plain
from tensorsan._guard.torch.step_check import StepCheck
from tensorsan._guard.torch.watched import weights_of

_SAMPLE = 64
"""Values of each weight that are compared, to see whether it has moved."""
_MOST_BYTES_IN_DOUBT = 64 << 20
"""Larger weights are copied only once their optimizer is known to need it."""

_moves_early: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
"""What each optimizer was seen to do. Most call the closure first and once, and need no copy."""
_probes: weakref.WeakKeyDictionary[Optimizer, Probe] = weakref.WeakKeyDictionary()


class ClosureStep:
    """One call of `optimizer.step(closure)`, and the weights and state from which it began."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.has_moved = False
        self._optimizer, self._calls = optimizer, 0
        # PyTorch's own all call the closure first, and only L-BFGS calls it again.
        self._is_pytorchs = type(optimizer).__module__.startswith("torch.optim.")
        moves = isinstance(optimizer, LBFGS) if self._is_pytorchs else _moves_early.get(optimizer)
        self._weights = [] if moves is False else list(filter(is_plain, weights_of(optimizer)))
        self._samples = self._sample() if moves is None else None
        self._copies: list[Tensor] | None = None
        self._state: dict[Any, Any] = {}
        if moves or (moves is None and sum(local_part(each).nbytes for each in self._weights) <= _MOST_BYTES_IN_DOUBT):
            self._copies = [local_part(weight).detach().clone() for weight in self._weights]
            self._state = _copied(optimizer.state)

    @property
    def can_undo(self) -> bool:
        return self._copies is not None

    def began_finite(self) -> bool:
        return self._copies is not None and all(census(each).finite for each in self._copies)

    def would_move_by_bad_gradients(self) -> bool:
        """SAM first moves the weights by the gradients that are there, before any closure could check them."""
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        if self._is_pytorchs or not gradients:
            return False
        probe = _probes.get(self._optimizer) or _probes.setdefault(self._optimizer, Probe())
        return StepCheck(probe, {"gradient": ([""] * len(gradients), gradients)}).is_alarming

    def closure_called(self) -> None:
        self._calls += 1
        if self._calls > 1:
            self.has_moved = _moves_early[self._optimizer] = True
        elif self._samples is not None:
            self.has_moved = _moves_early[self._optimizer] = not all(map(torch.equal, self._samples, self._sample()))
        else:
            self.has_moved = self.can_undo and not self._is_pytorchs

    def undo(self) -> None:
        if self._copies is None:
            return
        with torch.no_grad():
            for weight, copy in zip(self._weights, self._copies, strict=True):
                local_part(weight).copy_(copy)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)

    def _sample(self) -> list[Tensor]:
        return [local_part(weight).detach().flatten()[:_SAMPLE].clone() for weight in self._weights]


def _copied(state: Any) -> Any:
    """The items of a list are shared: the history of L-BFGS is large, and is only added to and dropped from."""
    if isinstance(state, dict):
        return {key: _copied(item) for key, item in state.items()}
    return state.detach().clone() if isinstance(state, Tensor) else list(state) if isinstance(state, list) else state
