"""Keeps the time spent on looking at arrays to a small share of the program's."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

R = TypeVar("R")

_FREE_LOOKS = 4
_FREE_SECONDS = 0.05
_SHARE = 0.02


class Budget:
    """For one place in the program, so that a noisy loop does not use up the time of the others."""

    def __init__(self) -> None:
        self._began, self._spent, self._looks = time.monotonic(), 0.0, 0

    def allows(self) -> bool:
        self._looks += 1
        return self._looks <= _FREE_LOOKS or self._spent < _FREE_SECONDS + _SHARE * (time.monotonic() - self._began)

    def spend(self, work: Callable[..., R], *args: Any) -> R:
        start = time.thread_time()
        try:
            return work(*args)
        finally:
            self._spent += time.thread_time() - start
