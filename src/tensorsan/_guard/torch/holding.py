"""Holds an update back from inside the optimizer's pre-hook, which has no way to say so."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from tensorsan._frontends.torch.private import uncompiled
from tensorsan._patching import wrap


class _CallOff(BaseException):
    """Ends an optimizer's step. No `except Exception` of the optimizer's own may catch it."""


class _Thread(threading.local):
    stepping: tuple[Optimizer, ...] = ()
    """The optimizers whose steps are under way and can be called off, outermost first."""


_thread = _Thread()
_wrapped: weakref.WeakSet[type] = weakref.WeakSet()


def hold_back(optimizer: Optimizer) -> None:
    """PyTorch's optimizers pass over a weight that has no gradient. Others may take it for zero, or count the step."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = None
    if _thread.stepping and _thread.stepping[-1] is optimizer:
        raise _CallOff


def stepping_around(optimizer: Optimizer) -> Optimizer | None:
    """Another optimizer, whose step has called this one's."""
    return next((each for each in _thread.stepping if each is not optimizer), None)


def let_updates_be_called_off(optimizer: Optimizer, then: Callable[[Optimizer], None]) -> None:
    """`then` runs in place of the post-hooks."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim."):
        return
    if kind not in _wrapped:
        _wrapped.add(kind)
        wrap(kind, "step", functools.partial(_catching, None, then))
    # A scheduler has put a function here that goes straight to the class's earlier method.
    if "step" in vars(optimizer):
        wrap(optimizer, "step", functools.partial(_catching, weakref.ref(optimizer), then))


def _catching(
    bound: weakref.ref[Optimizer] | None, then: Callable[[Optimizer], None], original: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(original)
    def step(*args: Any, **kwargs: Any) -> Any:
        optimizer: Any = args[0] if bound is None else bound()
        outer, _thread.stepping = _thread.stepping, (*_thread.stepping, optimizer)
        try:
            return original(*args, **kwargs)
        except _CallOff:
            then(optimizer)
        finally:
            _thread.stepping = outer

    return uncompiled(step, callees_too=False)
