"""A short history of magnitudes over steps, to tell a divergence from a sudden overflow."""

from __future__ import annotations

import collections
from typing import NamedTuple

from tensorsan._trace.thresholds import LEAST_GROWTH_RATE

_STEPS_KEPT = 512
_POINTS_REPORTED = 64


class Growth(NamedTuple):
    what: str
    curve: tuple[tuple[int, float], ...]
    """Steps, and the magnitude at each."""

    def thinned(self) -> tuple[tuple[int, float], ...]:
        """Enough of the curve to draw it, with its last point."""
        return self.curve[:: -max(1, len(self.curve) // _POINTS_REPORTED)][::-1]


class History:
    """One magnitude for each step. It has diverged once it has grown by `factor`, and geometrically."""

    def __init__(self, what: str, factor: float) -> None:
        self._what = what
        self._factor = factor
        self._points: collections.deque[tuple[int, float]] = collections.deque(maxlen=_STEPS_KEPT)

    def add(self, step: int, magnitude: float) -> None:
        if self._points and self._points[-1][0] == step:
            magnitude = max(magnitude, self._points.pop()[1])
        self._points.append((step, magnitude))

    def divergence(self) -> Growth | None:
        points = [point for point in self._points if point[1] > 0]
        if len(points) < 3:
            return None
        last = points[-1][1]
        # One jump is a bad batch, not a divergence: the step before must have been on the way already.
        rising = points[-2][1]
        starts = [
            index
            for index, (_, early) in enumerate(points[:-2])
            if last >= early * max(self._factor, LEAST_GROWTH_RATE ** (len(points) - 1 - index))
            and rising >= early * self._factor**0.25
        ]
        if not starts or last < max(magnitude for _, magnitude in points) / self._factor**0.25:
            return None
        start = starts[-1]
        while start and points[start - 1][1] * LEAST_GROWTH_RATE <= points[start][1]:
            start -= 1
        return Growth(self._what, tuple(points[start:]))
