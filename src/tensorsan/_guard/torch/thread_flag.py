"""A flag that a `with` block sets, for its own thread alone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class ThreadFlag(threading.local):
    is_set = False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        before, self.is_set = self.is_set, True
        try:
            yield
        finally:
            self.is_set = before
