"""Counts the memory that the shadows hold."""

from __future__ import annotations

import weakref

from tensorsan._frontends.host_results.values import Shadowed
from tensorsan._trace.free_memory import free_host_bytes
from tensorsan._trace.results import ResultTape

_CHECK_EVERY = 32 << 20
_LEAST_SPARE = 256 << 20


class ShadowMemory:
    def __init__(self, tape: ResultTape) -> None:
        self._tape = tape
        self._held = self._next_check = 0

    def hold(self, known: Shadowed) -> None:
        """Raises MemoryError while there is still room to say so."""
        size, lanes, tape = known.shadows[0].nbytes, len(known.shadows), self._tape
        weakref.finalize(known, self._release, size)
        self._held += size
        tape.shadow_bytes = max(tape.shadow_bytes, self._held)
        if self._held >= self._next_check:
            self._next_check, free = self._held + _CHECK_EVERY, free_host_bytes()
            tape.spare_bytes = min(tape.spare_bytes or free, free)
            # An op also needs room for its wide operands and results.
            if free < (2 + lanes) * size + lanes * _CHECK_EVERY + _LEAST_SPARE:
                raise MemoryError(f"it has taken {lanes * self._held / 2**30:.1f} GiB, and {free / 2**30:.1f} are left")

    def _release(self, size: int) -> None:
        self._held -= size
