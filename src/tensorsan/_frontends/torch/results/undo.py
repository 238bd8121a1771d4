"""Takes back what one call did to weights, gradients, optimizers and random state, so that it can run again."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch.results.memory import Memories


class Undo(contextlib.ExitStack):
    def __init__(self, memories: Memories) -> None:
        super().__init__()
        self._memories = memories
        self._saved: dict[int, object] = {}
        self.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())

    def save_values(self, tensor: Tensor) -> None:
        if self._memories.of(tensor).is_old and self._is_new(storage := tensor.untyped_storage()):
            self.callback(_put_back, storage, storage.clone())  # type: ignore[no-untyped-call]

    def save_gradients(self, leaves: list[Tensor]) -> None:
        for leaf in filter(self._is_new, leaves):
            self.callback(setattr, leaf, "grad", leaf.grad)

    def save_optimizer(self, optimizer: Any) -> None:
        if self._is_new(optimizer):
            for state in (*optimizer.param_groups, *optimizer.state.values(), optimizer.state):
                self.callback(_refill, state, dict(state))

    def _is_new(self, item: object) -> bool:
        known = id(item) in self._saved
        self._saved[id(item)] = item
        return not known


def _put_back(storage: Any, values: Any) -> None:
    if storage.nbytes() == values.nbytes():
        storage.copy_(values)


def _refill(state: dict[Any, Any], items: dict[Any, Any]) -> None:
    state.clear()
    state.update(items)
