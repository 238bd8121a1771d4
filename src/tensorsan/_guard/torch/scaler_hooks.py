"""Where a guard meets a GradScaler: when it scales the loss, steps the optimizer and updates its scale."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tensorsan._guard.torch import hooks, parallel, private, update_hooks
from tensorsan._guard.torch.call import current_call
from tensorsan._guard.torch.pending_update import PendingUpdate
from tensorsan._imports import when_imported
from tensorsan._patching import wrap

_held_scalers: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def install() -> None:
    """The wrappers outlive the last guard, since a scaler whose step was held back would raise in its `update`."""
    _patch_scaler(torch.amp.GradScaler)
    when_imported(parallel.SHARDED_SCALER, lambda module: _patch_scaler(module.ShardedGradScaler))


def listen_to(scaler: Any) -> None:
    for kind in type(scaler).__mro__[:-1]:
        _patch_scaler(kind)


@functools.cache
def _patch_scaler(kind: type) -> None:
    for name, watcher in (("scale", _scale), ("step", _scaler_step), ("update", _scaler_update)):
        if name in vars(kind):
            wrap(kind, name, functools.partial(_watching, watcher=watcher))


def _watching(original: Callable[..., Any], watcher: Callable[..., Any]) -> Callable[..., Any]:
    watch = private.never_traced(watcher)

    @functools.wraps(original)
    def method(scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, *args, **kwargs)
        return watch(original, scaler, *args, **kwargs)

    return method


def _scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    hooks.note_scaled(scaler, outputs)
    return original(scaler, outputs)


def _scaler_step(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """A scaler that finds an overflow never calls the optimizer, so the update begins here."""
    inner = update_hooks.innermost(optimizer)
    if not update_hooks.is_guarded(inner) and current_call() is None:
        update_hooks.offer(inner)
    if update_hooks.inside_update.is_set or not update_hooks.is_guarded(inner):
        return original(scaler, optimizer, *args, **kwargs)
    if (call := current_call()) is not None:
        call.scaler = scaler
    result = None
    if update_hooks.begin_update(
        PendingUpdate(inner, None, functools.partial(private.leave_to_scaler, scaler, optimizer))
    ):
        _held_scalers.discard(scaler)
        with update_hooks.inside_update():
            result = original(scaler, optimizer, *args, **kwargs)
    else:
        _held_scalers.add(scaler)
    update_hooks.end_update(inner)
    return result


def _scaler_update(original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> None:
    if scaler in _held_scalers:
        _held_scalers.discard(scaler)
        private.forget_step(scaler)
    else:
        original(scaler, *args, **kwargs)
