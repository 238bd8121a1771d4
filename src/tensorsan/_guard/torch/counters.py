"""The counters and schedulers that a step advances, kept as its first run left them: a replay is not to count."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Set
from functools import partial
from operator import setitem
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tensorsan._guard.torch.references import contents_of, names_in, own_function, reachable
from tensorsan._views.pytrees import Leaves

_Undo = Callable[[], object]


class _Variable(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


class Counters:
    """Of plain numbers, it takes the variables and attributes that the user's own code names."""

    def __init__(self, step: Callable[..., Any], batch: Leaves, optimizers: Sequence[Optimizer]) -> None:
        items = [item for _, item in reachable(step, batch)]
        own = (own_function(item, step) for item in items if isinstance(item, FunctionType | MethodType))
        functions = list(filter(None, own))
        attributes = {name for function in functions for name in names_in(function.__code__)}
        variables = [variable for function in functions for variable in _variables(function)]
        self._undos: list[_Undo] = []
        for item in items:
            if isinstance(item, LRScheduler):
                self._undos += partial(item.load_state_dict, item.state_dict()), *_settings(item.optimizer)
            elif isinstance(fields := getattr(item, "__dict__", None), dict):
                variables += _entries(fields, attributes)
        self._undos += (undo for optimizer in optimizers for undo in _settings(optimizer))
        self._numbers = [(each, number) for each in variables if type(number := each.read()) in (int, float)]
        self._replayed: list[Any] = []

    def restore(self) -> None:
        self._replayed = [variable.read() for variable, _ in self._numbers]
        for variable, number in self._numbers:
            variable.write(number)
        for undo in self._undos:
            undo()

    def wind_back(self) -> None:
        """After one replay and `restore`: undo the first run too, taking it to have counted as the replay did."""
        for (variable, number), replayed in zip(self._numbers, self._replayed, strict=True):
            if type(number) is type(replayed) is int:
                variable.write(number - (replayed - number))


def _entries(table: dict[str, Any], names: Set[str]) -> list[_Variable]:
    return [_Variable(partial(table.get, name), partial(setitem, table, name)) for name in table.keys() & names]


def _variables(function: FunctionType) -> Iterator[_Variable]:
    yield from _entries(function.__globals__, names_in(function.__code__))
    for cell in function.__closure__ or ():
        yield _Variable(partial(contents_of, cell), partial(setattr, cell, "cell_contents"))


def _settings(optimizer: Optimizer) -> Iterator[_Undo]:
    for group in optimizer.param_groups:
        yield partial(group.update, dict(group))
        if isinstance(rate := group.get("lr"), Tensor):
            yield partial(rate.detach().copy_, rate.detach().clone())
