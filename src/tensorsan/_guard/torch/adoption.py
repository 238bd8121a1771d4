"""Gives a loop's guard the optimizers that turn up later: one inside SAM or Lookahead, or one for a later stage."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from tensorsan._guard.machine import Machine
from tensorsan._guard.options import Options
from tensorsan._guard.torch import hooks
from tensorsan._guard.torch.watched import Watched

if TYPE_CHECKING:
    from tensorsan._guard.torch.hooks import Loop

_outlived: collections.deque[tuple[Watched, Options]] = collections.deque(maxlen=4)
"""Models whose guard has gone with its optimizers. Few are kept, since a callback may hold on to its model."""


def guard_of_weights(optimizer: Optimizer) -> Loop | None:
    return next((each for each in list(hooks.loops) if each.is_trained_by(optimizer)), None)


def adopt(make_guard: Callable[[Watched, None, Options], object], optimizer: Optimizer) -> None:
    """Guard the optimizer, if it trains a model that has a guard or has outlived one."""
    if (guard := guard_of_weights(optimizer)) is not None:
        # An engine steps optimizers of its own, inside the update that the guard has checked.
        if not guard.watched.engines:
            guard.add_optimizer(optimizer)
        return
    for entry in reversed(list(_outlived)):
        watched, options = entry
        if watched.is_trained_by(optimizer):
            _outlived.remove(entry)
            watched.add_optimizer(optimizer)
            make_guard(watched, None, options)
            return


def remember(watched: Watched, machine: Machine) -> None:
    """The guard is being freed, and its models may get another optimizer."""
    if models := watched.models:
        _outlived.append((Watched(models, []), dataclasses.replace(machine.options, first_step=machine.step)))


def forget(watched: Watched) -> None:
    """These optimizers have a new guard, and so have their models."""
    for entry in list(_outlived):
        if not entry[0].models or any(map(entry[0].is_trained_by, watched.optimizers)):
            _outlived.remove(entry)
