"""An update that is about to be made, and the way in which the program has asked for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch.optim import Optimizer

from tensorsan._guard.torch.closures import ClosureStep


class PendingUpdate(NamedTuple):
    optimizer: Optimizer
    closure: ClosureStep | None = None
    leave_to_scaler: Callable[[], bool] | None = None
    """If a loss scaler makes the update: call it for bad gradients. It returns whether the scaler will skip them."""

    @property
    def is_plain(self) -> bool:
        return self.closure is None and self.leave_to_scaler is None

    @property
    def has_moved(self) -> bool:
        """Whether the optimizer has changed the weights already, before this call of its closure."""
        return self.closure is not None and self.closure.has_moved

    def undo(self) -> None:
        if self.closure is not None:
            self.closure.undo()
