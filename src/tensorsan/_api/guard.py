"""`ts.guard`: a step that is watched cheaply, and replayed under the tracer when it goes bad."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

from tensorsan import _unwatched
from tensorsan._errors import TensorsanError
from tensorsan._guard.options import Options
from tensorsan._imports import is_installed, needs_extra, when_imported

if TYPE_CHECKING:
    from tensorsan._guard.torch import Guard

DEEPSPEED = "guard cannot hold back DeepSpeed's update, since its engine keeps the gradients; use `tensorsan run`"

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
) -> Callable[[Callable[_P, _R]], Callable[_P, _R | None]]:
    """Decorate a step. Its loss and gradients are counted before each update, and a bad step is replayed.

    `model` and `optimizer` are one of each, or lists. Without a backward pass, the result is counted instead. A fault
    raises `NumericsError` with the origin. With `on_fault="skip"` it is logged, the step is dropped and the call
    returns None, up to `max_skips` times in a row. `dump` is a folder for the report, the batch and a script.
    """
    if inspect.isroutine(model):
        raise TypeError("guard takes the model and the optimizer, not the step: write @ts.guard(model, optimizer)")
    options = checked_options(on_fault, max_skips, dump)
    given = not (model is None and optimizer is None and scaler is None)
    for_pytorch = functools.cache(lambda: pytorch_guard(model, optimizer, scaler, options))
    if given:
        for_pytorch()

    def decorate(step: Callable[_P, _R]) -> Callable[_P, _R | None]:
        _check_step(step)
        for_jax = functools.cache(lambda: _jax().guarded(step, Options(**options)))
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

    return decorate


def checked_options(on_fault: str, max_skips: int, dump: str | os.PathLike[str] | None) -> dict[str, Any]:
    if on_fault not in ("raise", "skip"):
        raise ValueError(f'on_fault is "raise" or "skip", not {on_fault!r}')
    if type(max_skips) is not int or max_skips < 0:
        raise ValueError(f"max_skips is a number of steps, 0 or more, not {max_skips!r}")
    folder = None if dump is None else Path(dump).expanduser().absolute()
    # Better now than at step 40,000.
    if folder and not (existing := next(each for each in (folder, *folder.parents) if each.exists())).is_dir():
        raise ValueError(f"dump is a folder, but {existing} is a file")
    return {"on_fault": on_fault, "max_skips": max_skips, "dump": folder}


def pytorch_guard(model: Any, optimizer: Any, scaler: Any, options: dict[str, Any]) -> Guard:
    if "torch" not in sys.modules:
        if not (is_installed("torch") or is_installed("jax")):
            raise TensorsanError(f"{needs_extra('guarding PyTorch', 'torch')}; {needs_extra('JAX', 'jax')}")
        raise TensorsanError("guard takes PyTorch's models and optimizers, or a JAX step alone; neither is imported")
    import torch

    from tensorsan._guard.torch import Guard

    models, optimizers = (
        _listed(model, torch.nn.Module, "model"),
        _listed(optimizer, torch.optim.Optimizer, "optimizer"),
    )
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler is a torch.amp.GradScaler, not {type(scaler).__name__}")
    return Guard(models, optimizers, scaler=scaler, **options)


def _listed(given: Any, kind: type, name: str) -> list[Any]:
    from torch.optim import Optimizer

    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        # DeepSpeed's own Adams are plain optimizers, and work without its engine.
        if type(item).__module__.partition(".")[0] == "deepspeed" and not isinstance(item, Optimizer):
            raise TensorsanError(DEEPSPEED)
        if not isinstance(item, kind):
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
