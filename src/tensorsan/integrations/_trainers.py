"""`guard_trainer`: tells the trainers apart."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from tensorsan._guard.options import GuardEvent, checked_options
from tensorsan.integrations import _keras, _lightning, _transformers
from tensorsan.integrations._late import LateGuard

_T = TypeVar("_T")
_LIBRARIES: tuple[Any, ...] = (_transformers, _lightning, _keras)


def guard_trainer(
    trainer: _T,
    *,
    on_fault: Literal["raise", "skip"] = "raise",
    max_skips: int = 10,
    dump: str | os.PathLike[str] | None = None,
    spikes: bool = True,
    callback: Callable[[GuardEvent], object] | None = None,
) -> _T:
    """Guard each training step of a transformers or Lightning `Trainer`, or of a Keras model.

    The options are those of `ts.guard`. Returns the trainer.
    """
    library = next((each for each in _LIBRARIES if each.owns(trainer)), None)
    if library is None:
        kinds = "a Keras model, or a transformers or Lightning Trainer"
        raise TypeError(f"guard_trainer takes {kinds}, not {type(trainer).__name__}")
    library.attach(trainer, LateGuard(checked_options(on_fault, max_skips, dump, spikes, callback=callback)))
    return trainer
