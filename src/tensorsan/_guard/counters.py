"""The counters and schedulers that a step advances, kept as its first run left them: a replay is not to count."""

from __future__ import annotations

import contextlib
import dis
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import setitem
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tensorsan._guard import obstacles

_NUMBERS = int, float

_Undo = Callable[[], object]


def save(step: Callable[..., Any], batch: obstacles.Leaves, optimizers: Sequence[Optimizer]) -> _Undo:
    """Returns what puts them back. Of plain numbers, it takes those that the user's own code assigns to."""
    items = [item for _, item in obstacles.reachable(step, batch)]
    own = (obstacles.own_function(item, step) for item in items if isinstance(item, FunctionType | MethodType))
    functions = list(filter(None, own))
    attributes = {name for function in functions for name in _assigned(function.__code__, "STORE_ATTR")}
    undos = [undo for function in functions for undo in _variables(function)]
    for item in items:
        if isinstance(item, LRScheduler):
            undos += partial(item.load_state_dict, item.state_dict()), *_settings(item.optimizer)
        elif isinstance(fields := getattr(item, "__dict__", None), dict):
            undos += _numbers(fields, attributes)
    undos += (undo for optimizer in optimizers for undo in _settings(optimizer))
    return lambda: [undo() for undo in undos]


def _assigned(code: CodeType, instruction: str) -> set[str]:
    inner = (_assigned(constant, instruction) for constant in code.co_consts if isinstance(constant, CodeType))
    return {each.argval for each in dis.get_instructions(code) if each.opname == instruction}.union(*inner)


def _numbers(table: dict[str, Any], names: set[str]) -> list[_Undo]:
    return [partial(setitem, table, name, table[name]) for name in names if type(table.get(name)) in _NUMBERS]


def _variables(function: FunctionType) -> Iterator[_Undo]:
    code = function.__code__
    yield from _numbers(function.__globals__, _assigned(code, "STORE_GLOBAL"))
    nonlocals = _assigned(code, "STORE_DEREF")
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not yet assigned
            if name in nonlocals and type(cell.cell_contents) in _NUMBERS:
                yield partial(setattr, cell, "cell_contents", cell.cell_contents)


def _settings(optimizer: Optimizer) -> Iterator[_Undo]:
    for group in optimizer.param_groups:
        yield partial(group.update, dict(group))
        if isinstance(rate := group.get("lr"), Tensor):
            yield partial(rate.detach().copy_, rate.detach().clone())
