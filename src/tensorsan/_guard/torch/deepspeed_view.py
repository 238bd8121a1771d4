"""Shows a DeepSpeed engine's optimizer to the health probe weight by weight. The engine updates flat copies."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tensorsan._guard.torch import deepspeed

_WEIGHT = "_tensorsan_weight"


class _View:
    """Has an optimizer's `param_groups` and `state`. They are sliced only for an update that is sampled."""

    def __init__(self, optimizer: Optimizer, engine: deepspeed.Engine) -> None:
        self._optimizer: Any = weakref.proxy(optimizer)
        self._engine = engine
        self._parts: dict[int, Tensor] = {}
        """By the id of the weight. Each keeps its identity, by which the probe knows its name."""
        self._places: dict[Tensor, tuple[Tensor, int]] = {}
        self._groups: list[dict[str, Any]] = []
        self._state = _State(self, id(optimizer.state))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        if not self._groups:
            self._groups = [{**group, "params": []} for group in self._optimizer.param_groups]
            for number, weight, whole, start, length in self._engine.pieces():
                if whole.is_contiguous() and length and start + length <= whole.numel():
                    part = self._part_of(weight, whole)
                    part.data, self._places[part] = _slice(whole, start, length), (whole, start)
                    self._groups[number]["params"].append(part)
        return self._groups

    @property
    def state(self) -> _State:
        """A new one after the optimizer has loaded another, as the probe expects."""
        if self._state.source != id(self._optimizer.state):
            self._state = _State(self, id(self._optimizer.state))
        return self._state

    def state_of(self, part: Tensor) -> dict[str, Any]:
        whole, start = self._places[part]
        return {
            key: _slice(item, start, len(part)) if isinstance(item, Tensor) and _is_alike(key, item, whole) else item
            for key, item in self._optimizer.state.get(whole, {}).items()
        }

    def release(self) -> None:
        """The engine may offload that memory."""
        for part in self._places:
            part.data = part.new_empty(0)
        self._places, self._groups = {}, []

    def _part_of(self, weight: Tensor, whole: Tensor) -> Tensor:
        if (part := self._parts.get(id(weight))) is None:
            part = self._parts[id(weight)] = whole.new_empty(0).requires_grad_()
            setattr(part, _WEIGHT, weight)
        return part


class _State(Mapping[Tensor, dict[str, Any]]):
    def __init__(self, view: _View, source: int) -> None:
        self._view: _View = weakref.proxy(view)
        self.source = source

    def __getitem__(self, part: Tensor) -> dict[str, Any]:
        return self._view.state_of(part)

    def __iter__(self) -> Iterator[Tensor]:
        return (part for group in self._view.param_groups for part in group["params"])

    def __len__(self) -> int:
        return sum(1 for _ in self)


_views: weakref.WeakKeyDictionary[deepspeed.Engine, _View] = weakref.WeakKeyDictionary()


def by_weight(optimizer: Optimizer) -> Any:
    """The optimizer itself, unless it is in an engine."""
    if (engine := deepspeed.engine_of(optimizer)) is None:
        return optimizer
    if engine not in _views:
        # The probe takes the optimizer's name from its class, and how it rounds from its module.
        kind = type(type(optimizer).__name__, (_View,), {"__module__": type(optimizer).__module__})
        _views[engine] = kind(optimizer, weakref.proxy(engine))
    return _views[engine]


def release(optimizer: object) -> None:
    if isinstance(optimizer, _View):
        optimizer.release()


def weight_of(part: Tensor) -> Tensor:
    return getattr(part, _WEIGHT, part)


def _is_alike(key: str, item: Tensor, whole: Tensor) -> bool:
    return key != "step" and item.shape == whole.shape and item.is_contiguous()


def _slice(whole: Tensor, start: int, length: int) -> Tensor:
    return whole.detach().view(-1)[start : start + length]
