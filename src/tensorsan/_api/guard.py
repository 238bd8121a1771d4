"""`ts.guard`: training that is watched cheaply, and replayed under the tracer when it goes bad."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

from tensorsan import _unwatched
from tensorsan._errors import TensorsanError
from tensorsan._guard.options import GuardEvent, Options, checked_options
from tensorsan._imports import is_installed, needs_extra, when_imported
from tensorsan._log import log

if TYPE_CHECKING:
    from tensorsan._guard.torch import LoopGuard, StepGuard
    from tensorsan._guard.torch.watched import Watched

_NO_OPTIMIZER = "ts.guard was given no optimizer and decorates no function, so it protects nothing"

_P = ParamSpec("_P")
_R = TypeVar("_R")


def guard(
    model: Any = None,
    optimizer: Any = None,
    *,
    scaler: Any = None,
    on_fault: Literal["raise", "skip"] = "raise",
    max_skips: int = 10,
    dump: str | os.PathLike[str] | None = None,
    spikes: bool = True,
    first_step: int | None = None,
    callback: Callable[[GuardEvent], object] | None = None,
) -> GuardHandle:
    """Protect a training loop from now on: each update is checked first, and a bad one is held back and explained.

    `model` and `optimizer` are one of each, or lists. A fault raises `NumericsError` with the origin. With
    `on_fault="skip"` it is logged and the step is dropped, up to `max_skips` times in a row; so is a spike, unless
    `spikes` is False. `dump` is a folder for the report, the batch and a script. Steps are numbered from `first_step`,
    or else from the optimizer's state. `callback` gets a `GuardEvent` for each fault, spike and measure of health.

    As a decorator it guards only that function, and can replay all of it. A call that is skipped returns None, and
    one without a backward pass has its result checked. In a `with` block it guards only that block.
    """
    if inspect.isroutine(model):
        raise TypeError("guard takes the model and the optimizer, not the step: write @ts.guard(model, optimizer)")
    return GuardHandle(
        model, optimizer, scaler, checked_options(on_fault, max_skips, dump, spikes, first_step, callback)
    )


class GuardHandle:
    """What `guard` returns. The protection does not depend on keeping it."""

    def __init__(self, model: Any, optimizer: Any, scaler: Any, options: Options) -> None:
        self._options = options
        self._is_given = not (model is None and optimizer is None and scaler is None)
        self._for_pytorch = functools.cache(lambda: step_guard(model, optimizer, scaler, options))
        self._loop: LoopGuard | None = None
        self._in_vain = weakref.finalize(self, log.warning, _NO_OPTIMIZER)
        try:
            if self._is_given and (watched := _watched(model, optimizer, scaler)).optimizers:
                from tensorsan._guard.torch import LoopGuard

                self._loop = LoopGuard(watched, scaler, options)
                self._in_vain.detach()
        except BaseException:
            self._in_vain.detach()
            raise

    def close(self) -> None:
        """Stop guarding the loop. Raises `NumericsError` if its last update harmed the weights."""
        if self._loop is not None:
            self._loop.close()

    def __enter__(self) -> GuardHandle:
        if self._loop is None:
            self._in_vain.detach()
            raise TypeError("`with ts.guard(model, optimizer)` needs the optimizer; `ts.trace` watches any block")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif self._loop is not None:
            self._loop.finish_quietly()

    def __call__(self, step: Callable[_P, _R]) -> Callable[_P, _R | None]:
        self._in_vain.detach()
        options, given, for_pytorch = self._options, self._is_given, self._for_pytorch
        if self._loop is not None:
            self._loop.detach()
        _check_step(step)
        if given:
            for_pytorch()
        for_jax = functools.cache(lambda: _jax().guarded(step, options))
        uses_jax: bool | None = None

        # A module's attributes are not the wrapper's, and a compiled function's would let the compiler unwrap it.
        @functools.wraps(step, updated=())
        def guarded(*args: _P.args, **kwargs: _P.kwargs) -> Any:
            nonlocal uses_jax
            if given:
                return for_pytorch().call(step, args, kwargs)
            if _is_for_jax(step, args, kwargs):
                return for_jax()(*args, **kwargs)
            # A step that is given only NumPy arrays may compute with either, so both guards check its result.
            check = for_jax().beside(args, kwargs) if "jax" in sys.modules else None
            if uses_jax is None:
                with _libraries_used() as used:
                    result = for_pytorch().call(step, args, kwargs)
                uses_jax = "JAX" in used
            else:
                result = for_pytorch().call(step, args, kwargs)
            if "jax" not in sys.modules:
                return result
            return (check or for_jax().beside(args, kwargs))(result, uses_jax)

        if "torch" in sys.modules:
            from tensorsan._frontends.torch.private import uncompiled

            uncompiled(guarded, callees_too=False)
        return guarded


def step_guard(model: Any, optimizer: Any, scaler: Any, options: Options) -> StepGuard:
    watched = _watched(model, optimizer, scaler, in_loop=False)
    from tensorsan._guard.torch import StepGuard

    return StepGuard(watched, scaler, options)


def _watched(model: Any, optimizer: Any, scaler: Any, *, in_loop: bool = True) -> Watched:
    if "torch" not in sys.modules:
        if not (is_installed("torch") or is_installed("jax")):
            raise TensorsanError(f"{needs_extra('guarding PyTorch', 'torch')}; {needs_extra('JAX', 'jax')}")
        raise TensorsanError("guard takes PyTorch's models and optimizers, or a JAX step alone; neither is imported")
    import torch

    from tensorsan._guard.torch import deepspeed
    from tensorsan._guard.torch.update_hooks import innermost
    from tensorsan._guard.torch.watched import Watched

    models, optimizers = (
        _listed(model, torch.nn.Module, "model"),
        _listed(optimizer, torch.optim.Optimizer, "optimizer"),
    )
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler is a torch.amp.GradScaler, not {type(scaler).__name__}")
    optimizers += filter(None, map(deepspeed.optimizer_of, filter(deepspeed.is_engine, models)))
    return Watched(models, list(dict.fromkeys(map(innermost, optimizers))), adopts=in_loop and not models)


def _listed(given: Any, kind: type, name: str) -> list[Any]:
    from tensorsan._guard.torch.deepspeed import is_wrapper

    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not (isinstance(item, kind) or (name == "optimizer" and is_wrapper(item))):
            raise TypeError(f"{name} is a torch {kind.__name__} or a list of them, not {type(item).__name__}")
    return items


def _check_step(step: object) -> None:
    if not callable(step):
        raise TypeError(f"guard decorates a function, not {type(step).__name__}")
    if inspect.isgeneratorfunction(step) or inspect.iscoroutinefunction(step) or inspect.isasyncgenfunction(step):
        raise TypeError("guard cannot watch a generator or a coroutine, which does its work after the call returns")


def _is_for_jax(step: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return "jax" in sys.modules and ("torch" not in sys.modules or _jax().claims((step, *args), kwargs))


@contextlib.contextmanager
def _libraries_used() -> Iterator[list[str]]:
    """The libraries besides PyTorch that compute in a block."""
    used: list[str] = []
    end = _unwatched.watch(used.append, when_imported)
    try:
        yield used
    finally:
        end()


def _jax() -> Any:
    from tensorsan._guard import jax

    return jax
