"""Keeps the buffers from before a call in training mode that may be no part of the step, such as an evaluation."""

from __future__ import annotations

from tensorsan._guard.torch.probe import Probe
from tensorsan._guard.torch.snapshot import BufferCopy
from tensorsan._guard.torch.step_check import StepCheck
from tensorsan._guard.torch.watched import Watched

_STATISTICS = "running_mean", "running_var"


class EarlyBuffers:
    def __init__(self, watched: Watched) -> None:
        self._watched, self._copy, self._probe = watched, BufferCopy(), Probe()
        self._is_taken = False

    def take(self) -> None:
        """Only the first such call between two updates costs a copy."""
        if not (self._is_taken or self._watched.is_partitioned):
            self._copy.take(self._watched.slots)
            self._is_taken = True

    def mend(self, *, only_statistics: bool = False) -> str | None:
        """Put them back if one has gone bad, and return its name. It waits for the GPU. A -Inf is a mask."""
        if not self._is_taken:
            return None
        named = zip(*self._watched.buffers(), strict=True)
        chosen = {name: buffer for name, buffer in named if not only_statistics or name.endswith(_STATISTICS)}
        found = StepCheck(self._probe, {"buffer": (list(chosen), list(chosen.values()))}).finish().bad
        for bad in filter(self._watched.is_news, found):
            if bad.counts.nan or bad.counts.posinf:
                self._copy.restore()
                return bad.name
        return None

    def forget(self) -> None:
        if not self._is_taken:
            self._copy = BufferCopy()  # its memory is kept only while each step needs it
        self._is_taken = False
