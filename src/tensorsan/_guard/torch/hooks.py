"""Where a guard meets a step: at the root of backward, around an optimizer's step, and in the loss scaler."""

from __future__ import annotations

import functools
import importlib
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tensorsan._frontends.torch.leaves import leaves
from tensorsan._frontends.torch.private import BACKWARD, dense_parts, running_node, uncompiled
from tensorsan._guard.torch import private
from tensorsan._guard.torch.call import AbortStep, Call, Listener, current_call
from tensorsan._patching import SharedPatches, wrap

if TYPE_CHECKING:
    from tensorsan._patching import Undo

_listeners: weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[Listener]] = weakref.WeakKeyDictionary()
_held_scalers: weakref.WeakSet[Any] = weakref.WeakSet()


class _Stepping(threading.local):
    by_scaler = False


_stepping = _Stepping()


def innermost(optimizer: Any) -> Any:
    """Accelerate and Lightning wrap the optimizer that does the work."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if isinstance(inner, Optimizer) else optimizer


def listen(listener: Listener, optimizers: list[Optimizer], scaler: Any) -> None:
    _PATCHES.acquire()
    weakref.finalize(listener, _PATCHES.release).atexit = False
    _install_for_good()
    for kind in type(scaler).__mro__[:-1] if scaler is not None else ():
        _patch_scaler(kind)
    for optimizer in optimizers:
        if optimizer not in _listeners:
            _listeners[optimizer] = weakref.WeakSet()
            optimizer.register_step_pre_hook(_before_step)
            optimizer.register_step_post_hook(_after_step)
        for older in _listeners[optimizer]:
            older.give_way()
        _listeners[optimizer].add(listener)


@functools.cache
def _install_for_good() -> None:
    """These outlive the last guard, and then only pass calls on.

    The garbage collector may free a guard at any moment. `Optimizer.step` raises if a hook is removed while it loops
    over them, and a scaler whose step was held back raises in the `update` that follows, unless that is wrapped.
    """
    register_optimizer_step_pre_hook(_before_any_step)
    _patch_scaler(torch.amp.GradScaler)


def _patch_backward(undos: list[Undo]) -> None:
    # A trace may keep this wrapper beneath its own, and the next guard's wrapper must not see each pass noted twice.
    active = [True]

    def noting_roots(backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if active and not torch.compiler.is_compiling() and (call := current_call()) and running_node() is None:
                _note_pass(call, roots, kwargs.get("accumulate_grad", True))
            return backward(roots, *args, **kwargs)

        return uncompiled(run_backward, callees_too=False)

    undos += wrap(importlib.import_module(BACKWARD[0]), BACKWARD[1], noting_roots), active.clear


_PATCHES = SharedPatches(_patch_backward)


@uncompiled
def _note_pass(call: Call, roots: Any, fills_gradients: bool) -> None:
    # A compiler differentiates too, with tensors that hold no data.
    if any(not isinstance(root, Tensor) or dense_parts(root) != [] for root in roots):
        call.passes += 1
        call.fills_gradients |= fills_gradients
        if call.scaler is None:
            call.losses += _losses_in(roots)


def _losses_in(roots: Iterable[object]) -> list[Tensor]:
    """A root with many values may hold a mask, and is judged by the gradients that it gives."""
    found = (root for root in roots if isinstance(root, Tensor) and root.numel() == 1)
    return [root.detach() for root in found if torch.func.debug_unwrap(root) is root]


def _listeners_of(optimizer: Optimizer) -> list[Listener]:
    call = current_call()
    return [call.listener] if call is not None and call.replay else list(_listeners.get(optimizer, ()))


def _begin_update(optimizer: Optimizer, *, plain: bool) -> bool:
    return all([listener.begin_update(optimizer, plain=plain) for listener in _listeners_of(optimizer)])  # noqa: C419


def _end_update(optimizer: Optimizer) -> None:
    for listener in _listeners_of(optimizer):
        listener.end_update(optimizer)


def _hold_back(optimizer: Optimizer) -> None:
    """PyTorch's optimizers pass over a weight that has no gradient."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = None


@private.never_traced
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if _stepping.by_scaler:
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        if not _begin_update(optimizer, plain=True):
            _hold_back(optimizer)
        return None

    def closure_then_check(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        if not _begin_update(optimizer, plain=False):
            _hold_back(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_check, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_check}


@private.never_traced
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not _stepping.by_scaler:
        _end_update(optimizer)


@uncompiled
def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or (call := current_call()) is None or innermost(optimizer) in _listeners:
        return
    if call.replay:
        raise AbortStep
    if not call.updating:  # an optimizer may be made of others
        call.stray = type(optimizer).__name__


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
    if (call := current_call()) is not None:
        call.scaler = scaler
        call.losses += _losses_in(leaf for _, leaf in leaves(outputs, ""))
    return original(scaler, outputs)


def _scaler_step(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """A scaler that finds an overflow never calls the optimizer, so the update begins here."""
    inner = innermost(optimizer)
    if _stepping.by_scaler or inner not in _listeners:
        return original(scaler, optimizer, *args, **kwargs)
    if (call := current_call()) is not None:
        call.scaler = scaler
    result = None
    if _begin_update(inner, plain=False):
        _held_scalers.discard(scaler)
        _stepping.by_scaler = True
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        finally:
            _stepping.by_scaler = False
    else:
        _held_scalers.add(scaler)
    _end_update(inner)
    return result


def _scaler_update(original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> None:
    if scaler in _held_scalers:
        _held_scalers.discard(scaler)
        private.forget_step(scaler)
    else:
        original(scaler, *args, **kwargs)
