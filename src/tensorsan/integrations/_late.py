"""A guard for a trainer, which makes its optimizers and wraps its model only once training begins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensorsan._api.guard import step_guard
from tensorsan._guard.options import Options

if TYPE_CHECKING:
    from tensorsan._guard.torch import StepGuard


class LateGuard:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._made: tuple[list[Any], StepGuard] | None = None

    def of(self, model: Any, optimizers: Sequence[Any], scaler: Any, step: int) -> StepGuard:
        """Steps are numbered as the trainer does, which may have resumed from a checkpoint."""
        parts = [model, *optimizers]
        if self._made is None or self._made[0] != parts:
            guard = step_guard(model, list(optimizers), scaler, self.options)
            guard.always_updates = True
            if self._made is not None and self._made[1].watches(model):
                guard.take_over(self._made[1])
            self._made = parts, guard
        guard = self._made[1]
        guard.number_from(step)
        return guard

    def check_state(self, model: Any, *, all_ranks: bool, saving: bool = True, optimizers: bool = True) -> None:
        """The trainer may have been given another model since its last step."""
        if self._made is not None and model is not None and self._made[1].watches(model):
            self._made[1].check_state(all_ranks=all_ranks, saving=saving, optimizers=optimizers)

    def __getstate__(self) -> dict[str, Any]:
        """A trainer that spawns its ranks is pickled, and each makes a guard of its own."""
        return {**vars(self), "_made": None}
