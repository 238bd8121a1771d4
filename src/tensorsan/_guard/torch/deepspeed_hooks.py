"""Where a guard meets a DeepSpeed engine: when it is made, at its loss, at its update, and before its checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from tensorsan._frontends.torch.names import live_objects
from tensorsan._guard.torch import deepspeed, hooks, private, saves, update_hooks
from tensorsan._guard.torch.pending_update import PendingUpdate
from tensorsan._imports import when_imported
from tensorsan._patching import wrap


def find_engines(models: Sequence[Module], optimizers: Sequence[Optimizer]) -> None:
    """Raises if one of the optimizers is in an engine that cannot be guarded."""
    _install_for_good()
    if not (unknown := [each for each in optimizers if _kinds and deepspeed.engine_of(each) is None]):
        return
    # A program may name the model and the optimizer that it gave to the engine, and not the engine.
    for engine in list(filter(deepspeed.is_engine, models)) or live_objects(_kinds[0]):
        if (optimizer := deepspeed.optimizer_of(engine)) is not None and optimizer in unknown:
            deepspeed.adapt(engine, optimizer)


_kinds: list[type] = []
"""The class of all engines, once it is imported."""


@functools.cache
def _install_for_good() -> None:
    """The wrappers only pass on the calls of an engine that has no guard."""
    when_imported(deepspeed.MODULE, _patch)


def _patch(module: Any) -> None:
    kind = module.DeepSpeedEngine
    _kinds.append(kind)
    wrap(kind, "__init__", _constructing)
    for name, watcher in (("backward", _scale), ("scale", _scale), ("step", _step), ("save_checkpoint", _save)):
        if hasattr(kind, name):
            wrap(kind, name, functools.partial(_watching, watcher=watcher))


def _guarded_optimizer(engine: Any) -> Optimizer | None:
    optimizer = deepspeed.optimizer_of(engine)
    return optimizer if optimizer is not None and update_hooks.is_guarded(optimizer) else None


def _constructing(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def construct(engine: Any, /, *args: Any, **kwargs: Any) -> None:
        # ZeRO may step the optimizer once, to make its state.
        with update_hooks.inside_update():
            original(engine, *args, **kwargs)
        if (optimizer := _guarded_optimizer(engine)) is not None:
            deepspeed.adapt(engine, optimizer)

    return construct


def _watching(original: Callable[..., Any], watcher: Callable[..., Any]) -> Callable[..., Any]:
    watch = private.never_traced(watcher)

    @functools.wraps(original)
    def method(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (optimizer := _guarded_optimizer(engine)) is None:
            return original(engine, *args, **kwargs)
        run = functools.partial(original, engine, *args, **kwargs)
        return watch(run, deepspeed.adapt(engine, optimizer), optimizer, args[0] if args else kwargs.get("loss"))

    return method


def _scale(run: Callable[[], Any], engine: deepspeed.Engine, optimizer: Optimizer, loss: object) -> Any:
    if engine.scaler is not None:
        hooks.note_scaled(engine.scaler, loss)
    return run()


def _step(run: Callable[[], Any], engine: deepspeed.Engine, optimizer: Optimizer, _: object) -> None:
    """The engine counts micro-batches in `step`, so that runs to its end even if the update is held back."""
    if not engine.is_update_due():
        run()
        return
    try:
        goes_on = update_hooks.begin_update(PendingUpdate(optimizer, None, lambda: engine.scaler is not None))
    except BaseException:
        engine.pass_over_update(run)
        raise
    if goes_on:
        with update_hooks.inside_update():
            run()
    else:
        engine.discard_gradients()
        engine.pass_over_update(run)
    update_hooks.end_update(optimizer)


def _save(run: Callable[[], Any], engine: deepspeed.Engine, optimizer: Optimizer, _: object) -> Any:
    """Every rank calls it and writes files of its own, so they agree before the first is written."""
    for guard in update_hooks.guards_of(optimizer):
        guard.check_state(all_ranks=True, saving=True, optimizers=True)
    with saves.unchecked():
        return run()
