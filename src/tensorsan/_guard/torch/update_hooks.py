"""Where a guard meets an optimizer's update."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tensorsan._frontends.torch.private import uncompiled
from tensorsan._guard.torch import deepspeed, private
from tensorsan._guard.torch.call import AbortStep, Listener, current_call
from tensorsan._guard.torch.closures import ClosureStep
from tensorsan._guard.torch.holding import (
    call_off_whole,
    enter_step,
    has_entered,
    hold_back,
    leave_step,
    let_updates_be_called_off,
    stepping_around,
)
from tensorsan._guard.torch.pending_update import PendingUpdate
from tensorsan._guard.torch.thread_flag import ThreadFlag
from tensorsan._patching import wrap
from tensorsan._report import NumericsError

_KEPT_CLOSURE = "forward_backward_func"
"""Where GSAM's `set_closure` leaves the closure for its next step."""


class _Thread(threading.local):
    first_step: ClosureStep | None = None
    """That of the SAM whose `second_step` is under way."""


on_unguarded_step: list[Callable[[Optimizer], None]] = []
"""They hear of an optimizer that is about to step outside any guard's update, and may give it a guard."""
_listeners: weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[Listener]] = weakref.WeakKeyDictionary()
_first_steps: weakref.WeakKeyDictionary[Optimizer, ClosureStep] = weakref.WeakKeyDictionary()
_thread = _Thread()
inside_update = ThreadFlag()
"""For a loss scaler or an engine, which has begun the update itself before it calls the optimizer."""


@functools.cache
def install() -> None:
    """It is never removed: a guard may be freed at any moment, and `Optimizer.step` raises if its hooks change."""
    register_optimizer_step_pre_hook(_before_any_step)


def innermost(optimizer: Any) -> Any:
    """Accelerate, Lightning and DeepSpeed wrap the optimizer that does the work."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if isinstance(inner, Optimizer) or deepspeed.is_wrapper(inner) else optimizer


def listen_to(optimizer: Optimizer, listener: Listener) -> None:
    if optimizer not in _listeners:
        _listeners[optimizer] = weakref.WeakSet()
        # Otherwise the optimizer inside it is guarded when that first steps.
        if private.has_step_hooks(optimizer):
            optimizer.register_step_pre_hook(_before_step)
            optimizer.register_step_post_hook(_after_step)
            optimizer.register_load_state_dict_post_hook(_after_load)
            let_updates_be_called_off(optimizer, end_update)
        _patch_two_steps(cast(type, type(optimizer)))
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


def listeners_of(optimizer: Optimizer) -> list[Listener]:
    call = current_call()
    return [call.listener] if call is not None and call.replay else list(_listeners.get(optimizer, ()))


def begin_update(update: PendingUpdate) -> bool:
    return all([listener.begin_update(update) for listener in listeners_of(update.optimizer)])  # noqa: C419


def end_update(optimizer: Optimizer) -> None:
    for listener in listeners_of(optimizer):
        listener.end_update(optimizer)


def _is_part_of_update(optimizer: Optimizer) -> bool:
    """Whether a scaler or a guarded optimizer has called this one, and so has begun the update."""
    outer = stepping_around(optimizer)
    return inside_update.is_set or (outer is not None and has_entered(outer) and is_guarded(outer))


def _after_load(optimizer: Optimizer) -> None:
    for listener in listeners_of(optimizer):
        listener.reloaded()


@private.never_traced
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if not enter_step(optimizer) or _is_part_of_update(optimizer) or not listeners_of(optimizer):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    closure = closure if closure is not None else vars(optimizer).get(_KEPT_CLOSURE)
    if not callable(closure):
        if (first := _thread.first_step) is not None and first.bad_gradients:
            first.undo()  # or the replay would meet the weights that they have spoilt
            first.bring_back_bad_gradients()
        if not begin_update(PendingUpdate(optimizer, first)):
            hold_back(optimizer)
        return None
    checked = _checking(optimizer, closure)
    return ((args[0], checked, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": checked})


def _checking(optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
    """The closure, followed by a check of the gradients that it has made."""
    step = ClosureStep(optimizer)
    update = PendingUpdate(optimizer, step)

    def run_and_check(*args: Any, **kwargs: Any) -> Any:
        try:
            loss = closure(*args, **kwargs)
            step.bring_back_bad_gradients()
            goes_on = begin_update(update)
        except NumericsError:
            step.undo()
            raise
        if not goes_on:
            step.undo()
            hold_back(optimizer, loss)
        return loss

    def checked(*args: Any, **kwargs: Any) -> Any:
        step.closure_called()
        return run_and_check(*args, **kwargs)

    # The closure must run even then: Lightning insists on it, and the other ranks wait for its collectives.
    if step.bad_gradients:
        with torch.enable_grad():
            run_and_check()
    return checked


@functools.cache
def _patch_two_steps(kind: type) -> None:
    """SAM is mostly used without a closure: `first_step` moves the weights, and `second_step` steps its base."""
    if hasattr(kind, "first_step") and hasattr(kind, "second_step"):
        wrap(kind, "first_step", _copying_first)
        wrap(kind, "second_step", _undoing_first)


def _copying_first(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def first_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        call = current_call()
        if is_guarded(optimizer) and not has_entered(optimizer) and not (call is not None and call.replay):
            _first_steps[optimizer] = ClosureStep(optimizer, is_moving=True)
        return original(optimizer, *args, **kwargs)

    return uncompiled(first_step)


def _undoing_first(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def second_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        step, base = _first_steps.pop(optimizer, None), getattr(optimizer, "base_optimizer", None)
        if step is None or not isinstance(base, Optimizer):
            return original(optimizer, *args, **kwargs)
        _thread.first_step = step
        try:
            return call_off_whole(base, functools.partial(original, optimizer, *args, **kwargs), end_update)
        finally:
            _thread.first_step = None

    return uncompiled(second_step)


@private.never_traced
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if leave_step(optimizer) and not _is_part_of_update(optimizer):
        end_update(optimizer)


@uncompiled
def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or is_guarded(innermost(optimizer)):
        return
    if (call := current_call()) is None:
        offer(innermost(optimizer))
        return
    if call.replay:
        raise AbortStep
    # An optimizer may be made of others.
    if not call.updating and not call.listener.adopts(innermost(optimizer)):
        call.stray = type(optimizer).__name__


def offer(optimizer: Optimizer) -> None:
    if isinstance(optimizer, Optimizer) and not _is_part_of_update(optimizer):
        for adopt in on_unguarded_step:
            adopt(optimizer)
