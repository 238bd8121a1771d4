"""Guards the steps and the saves of a Lightning `Trainer`. All use of Lightning's private API is here.

No callback will do: none spans both a step's forward and its backward pass, so none could run them again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tensorsan._errors import TensorsanError
from tensorsan._log import log
from tensorsan._patching import replace
from tensorsan._report import NumericsError
from tensorsan.integrations._late import LateGuard

_DEEPSPEED = (
    "guard_trainer cannot guard Lightning's DeepSpeed strategy, which lets no step be skipped; use `tensorsan run`"
)


def owns(trainer: object) -> bool:
    return hasattr(trainer, "fit_loop")


def attach(trainer: Any, late: LateGuard) -> None:
    if getattr(trainer.strategy, "strategy_name", None) == "deepspeed":
        raise TensorsanError(_DEEPSPEED)
    loop = trainer.fit_loop.epoch_loop
    automatic, manual = loop.automatic_optimization, loop.manual_optimization
    replace(automatic, "_make_closure", functools.partial(_make_closure, late, automatic))
    replace(manual, "advance", functools.partial(_advance, late, manual))
    trainer._tensorsan_guard = late
    _wrap(trainer, "save_checkpoint", _save_checkpoint)
    _wrap(trainer.fit_loop, "on_run_start", _on_run_start)
    _wrap(trainer.fit_loop, "on_run_end", _on_run_end)


def _make_closure(late: LateGuard, loop: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
    """Automatic optimization: the closure holds `training_step`, `zero_grad` and `backward`."""
    closure = type(loop)._make_closure(loop, arguments, *args, **kwargs)
    run = closure.closure
    # A result without a loss is how a `training_step` that returns None skips its batch.
    replace(closure, "closure", lambda: _guarded(late, loop.trainer, run, arguments) or loop.output_result_cls(None))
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


def _save_checkpoint(
    trainer: Any, save: Callable[..., Any], filepath: Any, weights_only: Any = None, *args: Any, **kwargs: Any
) -> Any:
    # After an exception or a signal, only some of the ranks may get here.
    _check(trainer, all_ranks=False, optimizers=not weights_only)
    return save(filepath, weights_only, *args, **kwargs)


def _on_run_start(loop: Any, start: Callable[[], None]) -> None:
    """By now the module has added its own callbacks."""
    for callback in loop.trainer.checkpoint_callbacks:
        _wrap(callback, "on_exception", _on_exception)
        for name in ("_save_topk_checkpoint", "_save_last_checkpoint"):
            if hasattr(callback, name):
                _wrap(callback, name, _save_by_callback)
    start()


def _on_run_end(loop: Any, end: Callable[[], None]) -> None:
    _check(loop.trainer, all_ranks=True, saving=False)
    end()


def _save_by_callback(callback: Any, save: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """`ModelCheckpoint` names the new file as its best or last one before it asks the trainer to save."""
    _check(trainer, all_ranks=not trainer.interrupted)
    return save(trainer, *args, **kwargs)


def _on_exception(callback: Any, save: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """A refused save must neither hide the first exception nor keep the trainer from its teardown."""
    try:
        save(*args, **kwargs)
    except NumericsError as error:
        log.warning("%s saved nothing: %s", type(callback).__name__, str(error).partition("\n")[0])


def _check(trainer: Any, **options: bool) -> None:
    """A callback may go on to serve a trainer that has no guard."""
    if (late := getattr(trainer, "_tensorsan_guard", None)) is not None:
        late.check_state(trainer.lightning_module, **options)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Once, and without a closure, since a trainer that spawns its ranks is pickled."""
    own = vars(owner).get(name)
    if getattr(own, "func", None) is not wrapper:
        original = own or functools.partial(_call_method, owner, name)
        replace(owner, name, functools.partial(wrapper, owner, original))


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(owner), name)(owner, *args, **kwargs)
