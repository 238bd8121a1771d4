"""Where a guard meets a step: at a model's call, backward, clipping, the update, the loss scaler and the schedule."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import clip_grad
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tensorsan._frontends.torch.leaves import leaves
from tensorsan._frontends.torch.private import BACKWARD, dense_parts, is_capturing, running_node, uncompiled
from tensorsan._guard.torch import deepspeed, parallel, private
from tensorsan._guard.torch.call import AbortStep, Listener, current_call
from tensorsan._guard.torch.holding import (
    enter_step,
    has_entered,
    hold_back,
    leave_step,
    let_updates_be_called_off,
    stepping_around,
)
from tensorsan._imports import when_imported
from tensorsan._patching import SharedPatches, wrap

if TYPE_CHECKING:
    from tensorsan._patching import Undo


class Loop(Listener, Protocol):
    """A guard with no step function, which hears of all that happens outside one."""

    def scaled(self, scaler: Any, losses: list[Tensor]) -> None: ...

    def backward(self, losses: list[Tensor]) -> None: ...

    def holds_schedule(self, scheduler: object, optimizer: Optimizer) -> bool: ...

    def called_without_gradients(self, module: Module) -> None: ...

    def zeroed(self, owner: Module | Optimizer) -> None: ...


class _Thread(threading.local):
    inside_update = False
    in_model = False
    unwatched = False


loops: weakref.WeakSet[Loop] = weakref.WeakSet()
on_unguarded_step: list[Callable[[Optimizer], None]] = []
"""They hear of an optimizer that is about to step outside any guard's update, and may give it a guard."""
_guards: weakref.WeakSet[Listener] = weakref.WeakSet()
_listeners: weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[Listener]] = weakref.WeakKeyDictionary()
_held_scalers: weakref.WeakSet[Any] = weakref.WeakSet()
_thread = _Thread()


def innermost(optimizer: Any) -> Any:
    """Accelerate, Lightning and DeepSpeed wrap the optimizer that does the work."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if isinstance(inner, Optimizer) or deepspeed.is_wrapper(inner) else optimizer


def listen(listener: Listener, scaler: Any) -> Undo:
    _PATCHES.acquire()
    _install_for_good()
    _guards.add(listener)
    if scaler is not None:
        listen_to_scaler(scaler)
    stop = weakref.finalize(listener, _PATCHES.release)
    stop.atexit = False
    return stop


def listen_to_scaler(scaler: Any) -> None:
    for kind in type(scaler).__mro__[:-1]:
        _patch_scaler(kind)


def listen_to(optimizer: Optimizer, listener: Listener) -> None:
    if optimizer not in _listeners:
        _listeners[optimizer] = weakref.WeakSet()
        # Otherwise the optimizer inside it is guarded when that first steps.
        if private.has_step_hooks(optimizer):
            optimizer.register_step_pre_hook(_before_step)
            optimizer.register_step_post_hook(_after_step)
            optimizer.register_load_state_dict_post_hook(_after_load)
            let_updates_be_called_off(optimizer, end_update)
    for older in list(_listeners[optimizer]):
        older.give_way(optimizer)
    _listeners[optimizer].add(listener)


def stop_listening_to(optimizer: Optimizer, listener: Listener) -> None:
    if optimizer in _listeners:
        _listeners[optimizer].discard(listener)


def is_guarded(optimizer: Optimizer) -> bool:
    return bool(_listeners.get(optimizer))


def guards_of(optimizer: Optimizer) -> list[Any]:
    return list(_listeners.get(optimizer, ()))


@contextlib.contextmanager
def inside_update() -> Iterator[None]:
    """For a loss scaler or an engine, which has begun the update itself before it calls the optimizer."""
    before, _thread.inside_update = _thread.inside_update, True
    try:
        yield
    finally:
        _thread.inside_update = before


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For the guard's own calls of the model."""
    before, _thread.unwatched = _thread.unwatched, True
    try:
        yield
    finally:
        _thread.unwatched = before


@functools.cache
def _install_for_good() -> None:
    """These outlive the last guard, and then only pass calls on.

    The garbage collector may free a guard at any moment. `Optimizer.step` raises if a hook is removed while it loops
    over them, and a scaler whose step was held back raises in the `update` that follows, unless that is wrapped.
    """
    register_optimizer_step_pre_hook(_before_any_step)
    _patch_scaler(torch.amp.GradScaler)
    when_imported(parallel.SHARDED_SCALER, lambda module: _patch_scaler(module.ShardedGradScaler))


def _install(undos: list[Undo]) -> None:
    # A trace may keep a wrapper beneath its own, and the next guard's wrapper must not see each event noted twice.
    active = [True]

    def noting(note: Callable[..., object]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """The function is left out if `note` returns something true."""

        def make_wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def noted(*args: Any, **kwargs: Any) -> Any:
                if not torch.compiler.is_compiling() and active and not _thread.unwatched and note(*args, **kwargs):
                    return None
                return original(*args, **kwargs)

            return uncompiled(noted, callees_too=False)

        return make_wrapper

    undos += active.clear, private.intercept_module_calls(_intercept)
    undos.append(wrap(importlib.import_module(BACKWARD[0]), BACKWARD[1], noting(_note_pass)))
    undos.append(wrap(clip_grad, private.CLIP_WITH_NORM, noting(_note_clipping)))
    undos.append(wrap(torch.nn.utils, "clip_grads_with_norm_", noting(_note_clipping)))
    undos += (wrap(owner, "zero_grad", noting(_note_zeroing)) for owner in (Module, Optimizer))
    for kind in vars(lr_scheduler).values():
        if isinstance(kind, type) and issubclass(kind, lr_scheduler.LRScheduler) and "step" in vars(kind):
            undos.append(wrap(kind, "step", noting(_holds_schedule)))


_PATCHES = SharedPatches(_install)


def _intercept(module: Module, compiled: Any) -> Any:
    """Only the outermost call of a model is noted. This runs for every module, so it turns most away at once."""
    if _thread.in_model or _thread.unwatched:
        return compiled
    call = current_call()
    has_graph = call is not None or torch.is_grad_enabled()
    listeners = [call.listener] if call is not None else list(loops) if has_graph or module.training else ()
    if not listeners or running_node() is not None or private.is_transformed() or is_capturing():
        return compiled
    if not (listeners := [listener for listener in listeners if listener.is_model(module)]):
        return compiled
    if not has_graph:
        _note_call_without_gradients(module, listeners)
        listeners = []
    return functools.partial(_call_model, module, compiled or private.call_of(module), listeners)


def _call_model(
    module: Module, run: Callable[..., Any], listeners: list[Listener], /, *args: Any, **kwargs: Any
) -> Any:
    kept = _note_model_call(module, listeners, args, kwargs)
    _thread.in_model = True
    try:
        output = run(*args, **kwargs)
    finally:
        _thread.in_model = False
    _note_output(kept, output)
    return output


uncompiled(_call_model, callees_too=False)


@uncompiled
def _note_model_call(module: Module, listeners: list[Listener], args: Any, kwargs: Any) -> list[Any]:
    if (call := current_call()) is not None:
        call.note_inputs(args, kwargs)
    return [listener.model_called(module, args, kwargs) for listener in listeners]


@uncompiled
def _note_call_without_gradients(module: Module, guards: list[Any]) -> None:
    for loop in guards:
        loop.called_without_gradients(module)


@uncompiled
def _note_zeroing(owner: Module | Optimizer, *args: Any, **kwargs: Any) -> None:
    for loop in list(loops):
        loop.zeroed(owner)


@uncompiled
def _note_output(kept: list[Any], output: object) -> None:
    for model_call in filter(None, kept):
        model_call.keep_gradients_of(output)


@uncompiled
def _note_pass(roots: Any, *args: Any, accumulate_grad: bool = True, **kwargs: Any) -> None:
    call = current_call()
    # A compiler differentiates too, with tensors that hold no data.
    has_data = (call or loops) and any(not isinstance(root, Tensor) or dense_parts(root) != [] for root in roots)
    if not has_data or running_node() is not None:
        return
    if call is not None:
        call.passes += 1
        call.fills_gradients |= accumulate_grad
        if call.scaler is None:
            call.losses += _losses_in(roots)
    elif accumulate_grad and not is_capturing():
        for loop in list(loops):
            loop.backward(_losses_in(roots))


@uncompiled
def _note_clipping(parameters: Any, max_norm: float, total_norm: Tensor, *args: Any, **kwargs: Any) -> None:
    call = current_call()
    weights = [parameters] if isinstance(parameters, Tensor) else parameters
    # A generator is the clipping's to consume.
    if isinstance(weights, list | tuple) and not (call and call.replay) and not is_capturing():
        for guard in list(_guards):
            guard.clipped(weights, total_norm)


@uncompiled
def _holds_schedule(scheduler: Any, *args: Any, **kwargs: Any) -> bool:
    optimizer = innermost(getattr(scheduler, "optimizer", None))
    if not loops or not isinstance(optimizer, Optimizer):
        return False
    return any(loop.holds_schedule(scheduler, optimizer) for loop in list(loops) if loop in _listeners_of(optimizer))


def _losses_in(roots: Iterable[object]) -> list[Tensor]:
    """A root with many values may hold a mask, and is judged by the gradients that it gives."""
    found = (root for root in roots if isinstance(root, Tensor) and root.numel() == 1)
    return [root.detach() for root in found if torch.func.debug_unwrap(root) is root]


def _listeners_of(optimizer: Optimizer) -> list[Listener]:
    call = current_call()
    return [call.listener] if call is not None and call.replay else list(_listeners.get(optimizer, ()))


def begin_update(optimizer: Optimizer, *, plain: bool) -> bool:
    return all([listener.begin_update(optimizer, plain=plain) for listener in _listeners_of(optimizer)])  # noqa: C419


def end_update(optimizer: Optimizer) -> None:
    for listener in _listeners_of(optimizer):
        listener.end_update(optimizer)


def _is_part_of_update(optimizer: Optimizer) -> bool:
    """Whether a scaler or a guarded optimizer has called this one, and so has begun the update."""
    outer = stepping_around(optimizer)
    return _thread.inside_update or (outer is not None and has_entered(outer) and is_guarded(outer))


def _after_load(optimizer: Optimizer) -> None:
    for listener in _listeners_of(optimizer):
        listener.reloaded()


@private.never_traced
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if not enter_step(optimizer) or _is_part_of_update(optimizer) or not _listeners_of(optimizer):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        if not begin_update(optimizer, plain=True):
            hold_back(optimizer)
        return None

    def closure_then_check(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        if not begin_update(optimizer, plain=False):
            hold_back(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_check, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_check}


@private.never_traced
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if leave_step(optimizer) and not _is_part_of_update(optimizer):
        end_update(optimizer)


@uncompiled
def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or is_guarded(innermost(optimizer)):
        return
    if (call := current_call()) is None:
        _offer(innermost(optimizer))
        return
    if call.replay:
        raise AbortStep
    if not call.updating:  # an optimizer may be made of others
        call.stray = type(optimizer).__name__


def _offer(optimizer: Optimizer) -> None:
    if isinstance(optimizer, Optimizer) and not _is_part_of_update(optimizer):
        for adopt in on_unguarded_step:
            adopt(optimizer)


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
    note_scaled(scaler, outputs)
    return original(scaler, outputs)


def note_scaled(scaler: Any, outputs: Any) -> None:
    losses = _losses_in(leaf for _, leaf in leaves(outputs, ""))
    if (call := current_call()) is not None:
        call.scaler = scaler
        call.losses += losses
    elif not _thread.unwatched:
        for loop in list(loops):
            loop.scaled(scaler, losses)


def _scaler_step(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """A scaler that finds an overflow never calls the optimizer, so the update begins here."""
    inner = innermost(optimizer)
    if not is_guarded(inner) and current_call() is None:
        _offer(inner)
    if _thread.inside_update or not is_guarded(inner):
        return original(scaler, optimizer, *args, **kwargs)
    if (call := current_call()) is not None:
        call.scaler = scaler
    result = None
    if begin_update(inner, plain=False):
        _held_scalers.discard(scaler)
        with inside_update():
            result = original(scaler, optimizer, *args, **kwargs)
    else:
        _held_scalers.add(scaler)
    end_update(inner)
    return result


def _scaler_update(original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> None:
    if scaler in _held_scalers:
        _held_scalers.discard(scaler)
        private.forget_step(scaler)
    else:
        original(scaler, *args, **kwargs)
