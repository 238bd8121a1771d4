"""Decides what follows a step whose state shows no trace of a gradient, as when the norm of clipping overflows."""

from __future__ import annotations

from tensorsan._report import Note, Report

_LONG = 30
_FREE_REPLAYS, _STEPS_FOR_A_REPLAY = 3, 100
_ADVICE = (
    "The update is lost if the norm of clipping has overflowed, if the step discards gradients that are not finite, or "
    "if float16 has flushed them to zero. ts.locate on such a step shows the first two"
)


class Stalls:
    def __init__(self) -> None:
        self._steps = self._in_a_row = self._harmless = 0
        self._has_moved = self._told_of_this_run = False
        self._next_note = [0, 0]
        """The first step for another warning of a single stall, and of a long one."""

    def moved(self) -> None:
        self._steps += 1
        self._in_a_row, self._has_moved, self._told_of_this_run = 0, True, False

    @property
    def is_worth_a_replay(self) -> bool:
        """A replay is slow, and a rate of 0 or a loss scaler stalls a healthy run."""
        return not self._in_a_row and self._harmless < _FREE_REPLAYS + self._steps // _STEPS_FOR_A_REPLAY

    def stalled(self, step: int, *, was_replayed: bool, may_clip: bool) -> Report | None:
        """The step goes on. Returns a warning, ever more rarely, unless the stall is known to be harmless."""
        self._steps += 1
        self._in_a_row += 1
        self._harmless += was_replayed
        is_unexplained = may_clip and not was_replayed and self._in_a_row == 1 and self._has_moved
        is_long = self._in_a_row >= _LONG and not self._told_of_this_run
        if not (is_long or is_unexplained) or self._steps < self._next_note[is_long]:
            return None
        self._next_note[is_long], self._told_of_this_run = 2 * self._steps, is_long
        steps = f"The {self._in_a_row} steps up to step {step}" if is_long else f"Step {step}"
        what = f"{steps} left no trace of a gradient in the state."
        return Report(warnings=(Note(f"{what} {_ADVICE}"),))
