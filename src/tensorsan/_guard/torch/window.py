"""The calls whose gradients go into one update."""

from __future__ import annotations

from torch.optim import Optimizer

from tensorsan._guard.torch.snapshot import BufferCopy
from tensorsan._trace.thresholds import SKIPS_OF_A_COLLAPSE

# Where a collapse takes the usual loss scale.
_LEAST_SCALE = 2.0 ** (16 - SKIPS_OF_A_COLLAPSE)


class Window:
    def __init__(self) -> None:
        self.step = 0
        """Optimizer steps attempted so far, skipped ones included."""
        self.calls = 0
        """The calls so far that ran a backward pass."""
        self.dropped = False
        self.overflowed = False
        self.overflows_in_a_row = 0
        self.buffers: BufferCopy | None = None
        """As they were before its first call."""
        self.held: set[Optimizer] = set()
        """The optimizers whose update for this dropped window has been held back."""
        self._longest = 0

    def enter(self) -> None:
        """A call begins. A loop that got None may have left out the update, so a dropped window also ends by length."""
        if self.dropped and (not self.calls or 0 < self._longest <= self.calls):
            self.forget_drop()

    def holds(self, optimizer: Optimizer) -> bool:
        """A dropped window costs each optimizer one update, even if the guarded function is never called again."""
        if optimizer in self.held:
            self.forget_drop()
        return self.dropped

    def forget_drop(self) -> None:
        if self.dropped:
            self.dropped, self.calls, self.held = False, 0, set()

    def close(self) -> None:
        """An update was made, or held back."""
        if not self.dropped:
            self.step += 1
            self._longest = max(self._longest, self.calls)
        if self.calls:
            self.overflows_in_a_row = self.overflows_in_a_row + 1 if self.overflowed else 0
        self.calls, self.overflowed = 0, False

    def drop(self, *, call_failed: bool) -> None:
        """A call that failed with an error has not been counted yet."""
        self.step += 1
        self.dropped, self.overflowed = True, False
        self.calls += call_failed and bool(self.calls or self._longest)

    def has_collapsed(self, scale: float) -> bool:
        """Whether one more overflow shows that no scale will help."""
        return self.overflows_in_a_row + 1 >= SKIPS_OF_A_COLLAPSE or scale < _LEAST_SCALE
