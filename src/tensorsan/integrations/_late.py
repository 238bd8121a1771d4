"""A guard for a trainer, which makes its optimizers and wraps its model only once training begins."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensorsan._api.guard import checked_options, pytorch_guard

if TYPE_CHECKING:
    from tensorsan._guard import Guard


class LateGuard:
    def __init__(self, on_fault: str, max_skips: int, dump: str | os.PathLike[str] | None) -> None:
        self._options = checked_options(on_fault, max_skips, dump)
        self._made: tuple[list[Any], Guard] | None = None

    def of(self, model: Any, optimizers: Sequence[Any], scaler: Any, step: int) -> Guard:
        """Steps are numbered as the trainer does, which may have resumed from a checkpoint."""
        parts = [model, *optimizers]
        if self._made is None or self._made[0] != parts:
            self._made = parts, pytorch_guard(model, list(optimizers), scaler, self._options)
        guard = self._made[1]
        guard.window.step = step
        return guard

    def __getstate__(self) -> dict[str, Any]:
        """A trainer that spawns its ranks is pickled, and each makes a guard of its own."""
        return {**vars(self), "_made": None}
