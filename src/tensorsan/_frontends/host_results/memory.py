"""Counts the memory that the shadows hold."""

from __future__ import annotations

import os
import re
import weakref
from pathlib import Path

from tensorsan._frontends.host_results.values import Shadowed
from tensorsan._trace.results import ResultTape

_BETWEEN_LOOKS = 1 << 25


class ShadowMemory:
    def __init__(self, tape: ResultTape) -> None:
        self._tape = tape
        self._held = self._next_look = 0

    def hold(self, known: Shadowed) -> None:
        size, tape = known.shadows[0].nbytes, self._tape
        weakref.finalize(known, self._release, size).atexit = False
        self._held += size
        tape.shadow_bytes = max(tape.shadow_bytes, self._held)
        if self._held >= self._next_look:
            self._next_look = self._held + _BETWEEN_LOOKS
            spare = _available()
            tape.spare_bytes = min(tape.spare_bytes or spare, spare)

    def _release(self, size: int) -> None:
        self._held -= size


def _available() -> int:
    """Where the system does not say, half of all."""
    try:
        return int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0]) << 10
    except (OSError, IndexError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
