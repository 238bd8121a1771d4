"""Guards every optimizer that a program makes, for `tensorsan run --guard`. The models are found as they are called."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tensorsan._frontends.torch.private import uncompiled
from tensorsan._guard.options import Options
from tensorsan._guard.torch import hooks
from tensorsan._guard.torch.loop_guard import LoopGuard
from tensorsan._guard.torch.watched import Watched
from tensorsan._patching import wrap


class AutomaticGuard:
    """Optimizers that exist at one time share a guard, since they may share a loss."""

    def __init__(self, options: Options, on_optimizer: Callable[[], None]) -> None:
        self._options, self._on_optimizer = options, on_optimizer
        self._guard: Callable[[], LoopGuard | None] = lambda: None
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def start(self) -> None:
        wrap(Optimizer, "__init__", functools.partial(_followed_by, self._adopt))
        wrap(torch.amp.GradScaler, "__init__", functools.partial(_followed_by, hooks.listen_to_scaler))
        # An optimizer that was unpickled or copied has run no constructor.
        register_optimizer_step_pre_hook(self._before_step)

    @uncompiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._adopt(optimizer)

    def _adopt(self, optimizer: Optimizer) -> None:
        if optimizer in self._seen:
            return
        self._seen.add(optimizer)
        self._on_optimizer()
        if hooks.is_guarded(optimizer):
            return
        if (guard := self._guard()) is not None and guard.watched.optimizers:
            guard.add_optimizer(optimizer)
        else:
            self._guard = weakref.ref(LoopGuard(Watched([], [optimizer], adopts=True), None, self._options))


def _followed_by(then: Callable[[Any], None], constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def construct(made: Any, /, *args: Any, **kwargs: Any) -> None:
        constructor(made, *args, **kwargs)
        then(made)

    return uncompiled(construct)
