"""Tells of the updates that a loss scaler skips, since it takes any NaN in the gradients for an overflow."""

from __future__ import annotations

import logging

from tensorsan._invocation import tracer
from tensorsan._log import log

_SKIPPED = (
    "The loss scaler skips step %d, its skip number %d: gradients are not finite at a scale of %g. An overflow now and "
    "then is normal. If the scale keeps falling, backward may make a NaN, which %s traces to its line."
)


class Overflows:
    def __init__(self) -> None:
        self._count = self._unexpected = 0
        self._working_scale = 0.0

    def passed(self, scale: float) -> None:
        self._working_scale = scale

    def add(self, step: int, scale: float) -> None:
        """A scaler tries higher scales until one overflows. Any other skip is a warning, ever less often."""
        is_unexpected = scale <= self._working_scale
        self._count, self._unexpected = self._count + 1, self._unexpected + is_unexpected
        level = logging.WARNING if is_unexpected and self._unexpected.bit_count() == 1 else logging.INFO
        log.log(level, _SKIPPED, step, self._count, scale, tracer())
