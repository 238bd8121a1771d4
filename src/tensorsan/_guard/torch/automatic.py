"""Guards every optimizer that a program makes, for `tensorsan run --guard`. The models are found as they are called."""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tensorsan._frontends.torch.private import uncompiled
from tensorsan._guard.options import Options
from tensorsan._guard.torch import private, scaler_hooks, update_hooks
from tensorsan._guard.torch.adoption import guard_of_weights
from tensorsan._guard.torch.loop_guard import LoopGuard
from tensorsan._guard.torch.pending_update import PendingUpdate
from tensorsan._guard.torch.watched import Watched
from tensorsan._patching import wrap

_lock = threading.RLock()


class _SharedGuard(LoopGuard):
    """A guard serves one thread. If another thread calls a model, the optimizers are given a guard each."""

    def __init__(self, optimizer: Optimizer, options: Options) -> None:
        self._maker, self._is_split = threading.get_ident(), False
        super().__init__(Watched([], [optimizer], adopts=True), None, options)

    @property
    def takes_more(self) -> bool:
        is_new = not (self.has_trained or self._is_split)
        return is_new and bool(self.watched.optimizers) and self._maker == threading.get_ident()

    def is_model(self, module: Module) -> bool:
        if not self._is_split and self._maker != threading.get_ident():
            with _lock:
                if not self._is_split and super().is_model(module):
                    self._split()
        return super().is_model(module)

    def begin_update(self, update: PendingUpdate) -> bool:
        """A compiled step hides the model's calls, so the model is looked for. Its buffers must be guarded too."""
        if not (self.has_trained or self.watched.models) and private.has_compiled():
            self._open()
            for each in gc.get_objects():
                if issubclass(type(each), Module) and private.is_built(each) and self.watched.is_model(each):
                    self.watched.adopt(each, self._probe)
            self._buffers.take(self.watched.slots)
        return super().begin_update(update)

    def _split(self) -> None:
        optimizers = self.watched.optimizers
        own = Watched(self.watched.models, optimizers[:1])
        for optimizer in optimizers[1:]:
            if not own.is_trained_by(optimizer):
                _SharedGuard(optimizer, self.machine.options)
        self.watched.refresh(self._probe)
        self._is_split = True


class AutomaticGuard:
    """Optimizers that are made before the first update share a guard, since they may share a loss.

    A later one has a guard of its own, as each run of a sweep needs, unless it trains a model that is guarded.
    """

    def __init__(self, options: Options, on_optimizer: Callable[[], None]) -> None:
        self._options, self._on_optimizer = options, on_optimizer
        self._guard: Callable[[], _SharedGuard | None] = lambda: None
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def start(self) -> None:
        wrap(Optimizer, "__init__", functools.partial(_followed_by, self._adopt))
        wrap(torch.amp.GradScaler, "__init__", functools.partial(_followed_by, scaler_hooks.listen_to))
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
        if update_hooks.is_guarded(optimizer):
            return
        if (guard := guard_of_weights(optimizer)) is not None:
            guard.add_optimizer(optimizer)
        elif (shared := self._guard()) is not None and shared.takes_more:
            shared.add_optimizer(optimizer)
        else:
            self._guard = weakref.ref(_SharedGuard(optimizer, self._options))


def _followed_by(then: Callable[[Any], None], constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def construct(made: Any, /, *args: Any, **kwargs: Any) -> None:
        constructor(made, *args, **kwargs)
        then(made)

    return uncompiled(construct)
