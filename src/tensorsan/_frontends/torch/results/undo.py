"""Takes back what one call did to weights, gradients, optimizers and random state, so that it can run again."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from tensorsan._frontends.torch.private import address_of
from tensorsan._frontends.torch.results.memory import Memories, is_plain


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

    def save_weights(self, weights: list[Tensor]) -> None:
        """Their gradients, and their memory, which a program may replace by assigning to `data`."""
        for weight in filter(self._is_new, weights):
            self.callback(setattr, weight, "grad", weight.grad)
            self.callback(_rebind, weight, weight.detach())

    def save_optimizer(self, optimizer: Any) -> None:
        if self._is_new(optimizer):
            self.save_weights([weight for group in optimizer.param_groups for weight in group["params"]])
            for state in (*optimizer.param_groups, *optimizer.state.values(), optimizer.state):
                self.callback(_refill, state, dict(state))
                for history in (each for each in state.values() if type(each) is list):
                    self.callback(history.__setitem__, slice(None), list(history))

    def save_generator(self, generator: torch.Generator) -> None:
        if (address := address_of(generator)) not in self._saved:
            self._saved[address] = generator
            self.callback(generator.set_state, generator.get_state())

    def _is_new(self, item: object) -> bool:
        known = id(item) in self._saved
        self._saved[id(item)] = item
        return not known


def _put_back(storage: Any, values: Any) -> None:
    if storage.nbytes() == values.nbytes():
        storage.copy_(values)


def _rebind(weight: Tensor, data: Tensor) -> None:
    if is_plain(weight) and weight.data_ptr() != data.data_ptr():
        weight.data = data


def _refill(state: dict[Any, Any], items: dict[Any, Any]) -> None:
    state.clear()
    state.update(items)
