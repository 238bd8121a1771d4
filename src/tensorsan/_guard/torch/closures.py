"""Undoes an update whose optimizer has moved the weights before it calls its closure, as SAM and L-BFGS do."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import LBFGS, Optimizer

from tensorsan._census import census
from tensorsan._guard.torch.private import is_batch_norm, local_part, version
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

    def __init__(self, optimizer: Optimizer, *, is_moving: bool = False) -> None:
        """`is_moving` is for SAM's `first_step`, after which the loop itself does the work of a closure."""
        self.has_moved = is_moving
        self._optimizer, self._calls = optimizer, 0
        # PyTorch's own all call the closure first, and only L-BFGS calls it again.
        self._is_pytorchs = type(optimizer).__module__.startswith("torch.optim.")
        moves = isinstance(optimizer, LBFGS) if self._is_pytorchs else is_moving or _moves_early.get(optimizer)
        # A first step may move too little to see, as with zero gradients, so every later one is watched too.
        self._versions = None if moves or self._is_pytorchs else self._versions_now()
        self._weights = [] if moves is False else list(filter(is_plain, weights_of(optimizer)))
        self._samples = self._sample() if moves is None else None
        self._copies: list[Tensor] | None = None
        self._state: dict[Any, Any] = {}
        self._momenta: list[tuple[Any, object]] | None = None
        self.bad_gradients = self._copy_bad_gradients()
        """SAM first moves the weights by the gradients that are there. These are weights, with copies of bad ones."""
        if moves or (moves is None and sum(local_part(each).nbytes for each in self._weights) <= _MOST_BYTES_IN_DOUBT):
            self._copies = [local_part(weight).detach().clone() for weight in self._weights]
            self._state = _copied(optimizer.state)

    @property
    def can_undo(self) -> bool:
        return self._copies is not None

    def began_finite(self) -> bool:
        return self._copies is not None and all(census(each).finite for each in self._copies)

    def bring_back_bad_gradients(self) -> None:
        """The second pass may be sound, and has cleared them."""
        for weight, gradient in self.bad_gradients:
            weight.grad = gradient

    def keep_momenta(self, models: Iterable[Module]) -> None:
        """GSAM sets the momentum of each batch norm to 0 between its closures, and back only at the end of its step."""
        if self._momenta is None and self.can_undo and not self._is_pytorchs:
            modules = (module for model in models for module in model.modules())
            self._momenta = [(module, module.momentum) for module in modules if is_batch_norm(module)]

    def closure_called(self) -> None:
        self._calls += 1
        if self._calls > 1 or (self._versions is not None and self._versions != self._versions_now()):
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
        self._optimizer.state.update(_copied(self._state))
        for module, momentum in self._momenta or ():
            module.momentum = momentum

    def _copy_bad_gradients(self) -> list[tuple[Tensor, Tensor]]:
        found = [(weight, weight.grad) for weight in self._weights if weight.grad is not None]
        if self._is_pytorchs or not found:
            return []
        probe = _probes.get(self._optimizer) or _probes.setdefault(self._optimizer, Probe())
        check = StepCheck(probe, {"gradient": ([""] * len(found), [gradient for _, gradient in found])}).finish()
        bad = {id(each.tensor) for each in check.bad}
        return [(weight, gradient.detach().clone()) for weight, gradient in found if id(gradient) in bad]

    def _versions_now(self) -> list[int]:
        return list(map(version, weights_of(self._optimizer)))

    def _sample(self) -> list[Tensor]:
        return [local_part(weight).detach().flatten()[:_SAMPLE].clone() for weight in self._weights]


def _copied(state: Any) -> Any:
    """The items of a list are shared: the history of L-BFGS is large, and is only added to and dropped from."""
    if isinstance(state, dict):
        return {key: _copied(item) for key, item in state.items()}
    return state.detach().clone() if isinstance(state, Tensor) else list(state) if isinstance(state, list) else state
