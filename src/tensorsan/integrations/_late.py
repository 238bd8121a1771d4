"""A guard for a trainer, which makes its optimizers and wraps its model only once training begins."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensorsan._api.guard import checked_options, pytorch_guard

if TYPE_CHECKING:
    from tensorsan._guard.torch import Guard


class LateGuard:
    def __init__(self, on_fault: str, max_skips: int, dump: str | os.PathLike[str] | None) -> None:
        self._options = checked_options(on_fault, max_skips, dump)
        self._made: tuple[list[Any], Guard] | None = None

    def of(self, model: Any, optimizers: Sequence[Any], scaler: Any, step: int) -> Guard:
        """Steps are numbered as the trainer does, which may have resumed from a checkpoint."""
        parts = [model, *optimizers]
        if self._made is None or self._made[0] != parts:
            guard = pytorch_guard(model, list(optimizers), scaler, self._options)
            if self._made is not None and self._made[1].watches(model):
                guard.take_over(self._made[1])
            self._made = parts, guard
        guard = self._made[1]
        guard.window.step = step
        return guard

    def check_state(self, model: Any, *, all_ranks: bool, saving: bool = True, optimizers: bool = True) -> None:
        """The trainer may have been given another model since its last step."""
        if self._made is not None and model is not None and self._made[1].watches(model):
            self._made[1].check_state(all_ranks=all_ranks, saving=saving, optimizers=optimizers)

    def __getstate__(self) -> dict[str, Any]:
        """A trainer that spawns its ranks is pickled, and each makes a guard of its own."""
        return {**vars(self), "_made": None}
