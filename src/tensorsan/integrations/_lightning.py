"""Guards the steps of a Lightning `Trainer`. All use of Lightning's private API is here.

No callback will do: none spans both a step's forward and its backward pass, so none could run them again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tensorsan.integrations._late import LateGuard


def owns(trainer: object) -> bool:
    return hasattr(trainer, "fit_loop")


def uses_deepspeed(trainer: Any) -> bool:
    return getattr(trainer.strategy, "strategy_name", None) == "deepspeed"


def attach(trainer: Any, late: LateGuard) -> None:
    loop = trainer.fit_loop.epoch_loop
    automatic, manual = loop.automatic_optimization, loop.manual_optimization
    automatic._make_closure = functools.partial(_make_closure, late, automatic)
    manual.advance = functools.partial(_advance, late, manual)


def _make_closure(late: LateGuard, loop: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
    """Automatic optimization: the closure holds `training_step`, `zero_grad` and `backward`."""
    closure = type(loop)._make_closure(loop, arguments, *args, **kwargs)
    run = closure.closure
    # A result without a loss is how a `training_step` that returns None skips its batch.
    closure.closure = lambda: _guarded(late, loop.trainer, run, arguments) or loop.output_result_cls(None)
    return closure


def _advance(late: LateGuard, loop: Any, arguments: Any) -> None:
    """Manual optimization: `training_step` does everything."""
    _guarded(late, loop.trainer, lambda: type(loop).advance(loop, arguments), arguments)


def _guarded(late: LateGuard, trainer: Any, run: Callable[[], Any], arguments: Any) -> Any:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    guard = late.of(trainer.strategy.model, trainer.optimizers, scaler, trainer.global_step)
    return guard.call(functools.partial(_run, run, trainer.lightning_module.training_step), (), dict(arguments))


def _run(run: Callable[[], Any], training_step: object, /, **arguments: object) -> Any:
    """The guard reads `training_step` for iterators, and watches the batch in `arguments`."""
    return run()
