"""Guards the `training_step` of a transformers `Trainer`: forward and backward, with the update after it."""

from __future__ import annotations

import math
from typing import Any

from tensorsan.integrations._late import LateGuard


def owns(trainer: object) -> bool:
    return hasattr(trainer, "training_step") and hasattr(trainer, "accelerator")


def uses_deepspeed(trainer: Any) -> bool:
    return bool(trainer.is_deepspeed_enabled)


def attach(trainer: Any, late: LateGuard) -> None:
    training_step = trainer.training_step

    def guarded(model: Any, *args: Any, **kwargs: Any) -> Any:
        guard = late.of(model, [trainer.optimizer], trainer.accelerator.scaler, trainer.state.global_step)
        loss = guard.call(training_step, (model, *args), kwargs)
        if loss is not None:
            return loss
        import torch

        # In its logs the trainer puts the mean so far in place of a NaN, unless that is turned off.
        return torch.tensor(math.nan if trainer.args.logging_nan_inf_filter else 0.0, device=trainer.args.device)

    trainer.training_step = guarded
