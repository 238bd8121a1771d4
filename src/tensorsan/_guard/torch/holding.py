"""Holds an update back from inside the optimizer's pre-hook, which has no way to say so."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import LBFGS, Optimizer

from tensorsan._frontends.torch.private import uncompiled
from tensorsan._patching import wrap


class _CallOff(BaseException):
    """Ends an optimizer's step. No `except Exception` of the optimizer's own may catch it."""

    def __init__(self, loss: object) -> None:
        self.loss = loss


class _Thread(threading.local):
    stepping: tuple[Optimizer, ...] = ()
    """The optimizers whose steps are under way and can be called off, outermost first."""
    hooked: tuple[Optimizer, ...] = ()
    """Those of them whose pre-hooks have run, once for each time."""


_thread = _Thread()
_wrapped: weakref.WeakSet[type] = weakref.WeakSet()


def hold_back(optimizer: Optimizer, loss: object = None) -> None:
    """PyTorch's optimizers pass over a weight that has no gradient. Others may take it for zero, or count the step.

    The step returns `loss`, which is that of its closure.
    """
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = None
    if _thread.stepping and _thread.stepping[-1] is optimizer:
        raise _CallOff(loss)


def stepping_around(optimizer: Optimizer) -> Optimizer | None:
    """Another optimizer, whose step has called this one's."""
    return next((each for each in _thread.stepping if each is not optimizer), None)


def enter_step(optimizer: Optimizer) -> bool:
    """Whether this is its outermost step. The hooks run again when a subclass calls `super().step()`."""
    if optimizer not in _thread.stepping:
        return True
    _thread.hooked += (optimizer,)
    return _thread.hooked.count(optimizer) == 1


def has_entered(optimizer: Optimizer) -> bool:
    """The step of a wrapper that never ran `Optimizer.__init__` runs no hooks."""
    return optimizer in _thread.hooked


def leave_step(optimizer: Optimizer) -> bool:
    """Whether this was its outermost step."""
    if _thread.hooked and _thread.hooked[-1] is optimizer:
        _thread.hooked = _thread.hooked[:-1]
    return optimizer not in _thread.hooked


def let_updates_be_called_off(optimizer: Optimizer, then: Callable[[Optimizer], None]) -> None:
    """`then` runs in place of the post-hooks."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim.") and kind is not LBFGS:
        return
    if kind not in _wrapped:
        _wrapped.add(kind)
        wrap(kind, "step", functools.partial(_catching, None, then))
    # A scheduler has put a function here that goes straight to the class's earlier method.
    if "step" in vars(optimizer):
        wrap(optimizer, "step", functools.partial(_catching, weakref.ref(optimizer), then))


def call_off_whole(optimizer: Optimizer, run: Callable[[], Any], then: Callable[[Optimizer], None]) -> Any:
    """Run code that steps the optimizer, and end all of that code if the update is held back."""
    return _catching(weakref.ref(optimizer), then, run)()


def _catching(
    bound: weakref.ref[Optimizer] | None, then: Callable[[Optimizer], None], original: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(original)
    def step(*args: Any, **kwargs: Any) -> Any:
        optimizer: Any = args[0] if bound is None else bound()
        outer, _thread.stepping = _thread.stepping, (*_thread.stepping, optimizer)
        hooked = _thread.hooked
        try:
            return original(*args, **kwargs)
        except _CallOff as call_off:
            if optimizer in outer:
                raise
            then(optimizer)
            return call_off.loss
        finally:
            _thread.stepping, _thread.hooked = outer, hooked

    return uncompiled(step, callees_too=False)
