"""Guards a transformers `Trainer`: its saves, and its `training_step`, which the update comes after."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tensorsan._patching import replace, wrap
from tensorsan.integrations._late import LateGuard


def owns(trainer: object) -> bool:
    return hasattr(trainer, "training_step") and hasattr(trainer, "accelerator")


def attach(trainer: Any, late: LateGuard) -> None:
    training_step = trainer.training_step

    def guarded(model: Any, *args: Any, **kwargs: Any) -> Any:
        guard = late.of(model, [trainer.optimizer], trainer.accelerator.scaler, trainer.state.global_step)
        guard.rechecks = any(map(_may_change_gradients, trainer.callback_handler.callbacks))
        loss = guard.call(training_step, (model, *args), kwargs)
        if loss is not None:
            return loss
        import torch

        # In its logs the trainer puts the mean so far in place of a NaN, unless that is turned off.
        return torch.tensor(math.nan if trainer.args.logging_nan_inf_filter else 0.0, device=trainer.args.device)

    replace(trainer, "training_step", guarded)
    _guard_saves(trainer, late)


def _may_change_gradients(callback: object) -> bool:
    """Between `training_step` and the update the trainer itself only clips them, which makes no NaN."""
    from transformers import TrainerCallback

    own = getattr(type(callback), "on_pre_optimizer_step", None)
    return own is not getattr(TrainerCallback, "on_pre_optimizer_step", None)


def _guard_saves(trainer: Any, late: LateGuard) -> None:
    def check(**options: bool) -> None:
        late.check_state(trainer.model, **options)

    def check_if_save_is_due() -> None:
        every = trainer.state.save_steps
        if trainer.args.save_strategy == "steps" and every and not trainer.state.global_step % every:
            check(all_ranks=True)

    _before(trainer.callback_handler, "on_step_end", check_if_save_is_due)
    # The end of training would be too late: the trainer first loads its best model and deletes the others.
    _before(trainer.callback_handler, "on_epoch_end", lambda: check(all_ranks=True, saving=False))
    # A signal, a callback or the program itself may ask only some of the ranks to save.
    _before(trainer, "_save_checkpoint", lambda: check(all_ranks=False))
    _before(trainer, "save_model", lambda: check(all_ranks=False, optimizers=False))


def _before(owner: Any, name: str, check: Callable[[], None]) -> None:
    def checking(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def checked(*args: Any, **kwargs: Any) -> Any:
            check()
            return original(*args, **kwargs)

        return checked

    wrap(owner, name, checking)
