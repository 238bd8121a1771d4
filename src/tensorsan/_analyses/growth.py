"""A short history of magnitudes over steps, to tell a divergence from a sudden overflow and from one bad batch."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorsan._trace.thresholds import (
    LEAST_GROWTH_RATE,
    LEAST_LEAP,
    LEAST_LUNGE,
    LEAST_RISE,
    RESTLESS_MOVE,
    RISE_SHARE,
)

_STEPS_KEPT = 512
_POINTS_REPORTED = 64
_CALM_STEPS = 4, 16
"""The least and the most steps that a leap is compared with."""
_STEPS_OF_HARM = 64
"""A wild update can leave weights that look calm for long, until a batch wakes the units that it blew up."""

Curve = Sequence[tuple[int, float]]


class Growth(NamedTuple):
    what: str
    curve: tuple[tuple[int, float], ...]
    """Steps, and the magnitude at each. That of a weight is the one with which the step began."""
    leapt: bool = False
    """Whether it began with a bad batch, which is that of the curve's second step."""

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

    def points(self) -> Curve:
        return list(self._points)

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


def leap(what: str, curve: Curve, read_moves: Callable[[], Curve]) -> Growth | None:
    """The jump by which one batch took a calm run to where it never came back from.

    `read_moves` gives how far the weights had moved just before each step.
    """
    points = [point for point in curve if point[1] > 0]
    least, most = _CALM_STEPS
    lowest_since = float("inf")
    found = None
    for index in range(len(points) - 1, least - 1, -1):
        value = points[index][1]
        lowest_since = min(lowest_since, value)
        if value < LEAST_LEAP * points[index - 1][1]:
            continue
        usual = max(size for _, size in points[max(index - most, 0) : index])
        if value >= LEAST_LEAP * usual and lowest_since > LEAST_RISE * usual:
            found = index
    if found is None:
        return None
    (step, value), moves = points[found], read_moves()
    if step not in dict(moves) or was_rising(points[: found + 1]):
        return None
    if lunge(moves, step, value / points[found - 1][1]) or restless_move(moves, step, _STEPS_OF_HARM):
        return None
    return Growth(what, tuple(points[found - 1 :]), leapt=True)


def was_rising(curve: Curve) -> bool:
    """Whether the step before the last was already on the way up."""
    sizes = [abs(value) for _, value in curve[-2 * _CALM_STEPS[1] :]]
    if len(sizes) <= _CALM_STEPS[0]:
        return False
    # The recent steps may all be part of the rise, and the early ones may be higher than any since.
    half = len(sizes) // 2
    usual = min(max(sizes[:half]), max(sizes[max(half - 2, 0) : -2][:half]))
    return usual > 0 and sizes[-2] / usual >= max(LEAST_RISE, (sizes[-1] / usual) ** RISE_SHARE)


def restless_move(moves: Curve, step: int, steps: int = _CALM_STEPS[1]) -> float | None:
    """The largest of the last moves before `step`, if no healthy run makes one so large."""
    # The first updates of a run are large beside weights that began near zero.
    largest = max([size for at, size in moves if _CALM_STEPS[0] < at <= step and size > 0][-steps:], default=0.0)
    return largest if largest >= RESTLESS_MOVE else None


def lunge(moves: Curve, step: int, jump: float) -> float | None:
    """How many times as far as usual the last update before `step` went, if that can explain a figure's `jump`."""
    sizes = [size for at, size in moves if at <= step and size > 0][-2 * _CALM_STEPS[1] :]
    if len(sizes) < _CALM_STEPS[0] - 1:
        return None
    # A rate that has been too high for a few steps has made several large updates.
    times = sizes[-1] / max(sizes[: -min(len(sizes) // 2, _CALM_STEPS[0])])
    return times if times >= max(LEAST_LUNGE, jump**RISE_SHARE) else None
