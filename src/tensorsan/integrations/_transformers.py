"""Guards the `training_step` of a transformers `Trainer`: forward and backward, with the update after it."""

from __future__ import annotations

import math
import os
from typing import Any, Literal, TypeVar

from tensorsan._api.guard import DEEPSPEED
from tensorsan._errors import TensorsanError
from tensorsan.integrations._late import LateGuard

_T = TypeVar("_T")


def guard_trainer(
    trainer: _T,
    *,
    on_fault: Literal["raise", "skip"] = "raise",
    max_skips: int = 10,
    dump: str | os.PathLike[str] | None = None,
) -> _T:
    """Guard each training step of a transformers `Trainer`, with the options of `ts.guard`. Returns the trainer."""
    own: Any = trainer
    if not (hasattr(own, "training_step") and hasattr(own, "accelerator")):
        raise TypeError(f"guard_trainer takes a transformers Trainer, not {type(own).__name__}")
    if own.is_deepspeed_enabled:
        raise TensorsanError(DEEPSPEED)
    late, training_step = LateGuard(on_fault, max_skips, dump), own.training_step

    def guarded(model: Any, *args: Any, **kwargs: Any) -> Any:
        guard = late.of(model, [own.optimizer], own.accelerator.scaler, own.state.global_step)
        loss = guard.call(training_step, (model, *args), kwargs)
        if loss is not None:
            return loss
        import torch

        # In its logs the trainer puts the mean so far in place of a NaN, unless that is turned off.
        return torch.tensor(math.nan if own.args.logging_nan_inf_filter else 0.0, device=own.args.device)

    own.training_step = guarded
    return trainer
