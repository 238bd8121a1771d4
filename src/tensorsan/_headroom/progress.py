"""Says now and then what a long assessment is doing."""

from __future__ import annotations

import logging
import time

from tensorsan._log import log, logger_named

_SECONDS_BETWEEN = 10.0
_log = logger_named("tensorsan.headroom")
_log.setLevel(log.level or logging.INFO)


class Progress:
    def __init__(self) -> None:
        self._start = self._last = time.monotonic()

    def __call__(self, doing: str) -> None:
        if (now := time.monotonic()) - self._last >= _SECONDS_BETWEEN:
            self._last = now
            _log.info("headroom, %.0f s: %s", now - self._start, doing)
