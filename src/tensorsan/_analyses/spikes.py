"""Tells whether a step's loss or gradient is far outside its own history."""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

from tensorsan._trace import thresholds

_BLOCK = 8
"""Steps that are summed up together, so that most steps cost only a comparison."""
_POINTS_KEPT = 32


class Figures(NamedTuple):
    """What one step measured, without a loss scale. A figure that is None or not finite is passed over."""

    loss: float | None = None
    """The mean over the window's micro-batches. It may be negative."""
    gradient: float | None = None
    """The largest magnitude of any gradient, after clipping."""
    norm: float | None = None
    """The gradients' norm before clipping, if the program clips."""


class Spike(NamedTuple):
    step: int
    figure: str
    """The field of `Figures` that is above its limit; of several, the first of loss, norm and gradient."""
    value: float
    usual: float
    """The largest magnitude of that figure in the recent healthy steps."""
    limit: float
    curve: tuple[tuple[int, float], ...]
    """The figure at the recent steps that were not skipped, and last at this one."""
    persists: bool
    """So many recent steps were spikes that the data or the weights have changed. Such a step is not to be skipped."""
    is_news: bool
    """Whether it is worth a warning and a replay. Of spikes that keep coming, ever fewer are."""
    figures: Figures = Figures()

    @property
    def times(self) -> float:
        """How far outside it is, as a multiple of `usual`."""
        return self.value / self.usual


class _Series:
    """The history of one figure, and the limit that follows from it."""

    def __init__(self, *, lags: bool) -> None:
        self.limit = math.inf
        self.high = 0.0
        """The largest recent magnitude."""
        self.start = 0.0
        """The largest magnitude of the run's first steps."""
        self.typical = 0.0
        self.curve: collections.deque[tuple[int, float]] = collections.deque(maxlen=_POINTS_KEPT - 1)
        self.fall = math.inf
        """The most that `start` counts for, as a multiple of `high`."""
        self._lags = lags
        self._block: list[float] = []
        self._highs: collections.deque[float] = collections.deque(maxlen=thresholds.SPIKE_HISTORY // _BLOCK)
        self._tails: collections.deque[float] = collections.deque(maxlen=thresholds.SPIKE_HISTORY // _BLOCK)
        self._factor = math.inf

    def learn(self, value: float, *, at_once: bool) -> None:
        # A step without a gradient, as one with no reward, says nothing about the size of the others.
        if not (size := abs(value)):
            return
        self._block.append(size)
        if len(self._block) == _BLOCK:
            self._close_block()
        if at_once and self._highs:
            self._highs[-1] = max(self._highs[-1], size)
            self._highs.append(size)
        if size > self.high and (at_once or not self._lags):
            self.high = size
            self._set_limit()

    def _close_block(self) -> None:
        block, self._block = sorted(self._block), []
        self.typical = block[_BLOCK // 2]
        # A limit that followed the loss at once would stay ahead of a divergence.
        before = max(self._highs, default=block[-1])
        self._highs.append(block[-1])
        self._tails.append(block[-1] / self.typical)
        self.high = before if self._lags else max(self._highs)
        if len(self._highs) * _BLOCK <= thresholds.SPIKE_START_STEPS:
            # One corrupt batch among them, which came too early to be seen, must not hide all later ones.
            self.start = max(self.start, min(block[-1], thresholds.SPIKE_START_FACTOR * block[-2]))
        least, most = thresholds.SPIKE_FACTORS
        self._factor = min(max(least, thresholds.SPIKE_TAIL_FACTOR * max(self._tails)), most)
        self._factor *= max(1.0, thresholds.SPIKE_START_STEPS / (len(self._highs) * _BLOCK))
        self._set_limit()

    def _set_limit(self) -> None:
        start = min(self.start, self.high * self.fall)
        self.limit = max(self._factor * self.high, thresholds.SPIKE_START_FACTOR * start)


class SpikeDetector:
    """Call `limits`, `judge` and `add` once for each step, in that order."""

    def __init__(self) -> None:
        self._series = _Series(lags=True), _Series(lags=False), _Series(lags=False)
        self._limits = Figures(math.inf, math.inf, math.inf)
        self._spiked = 0
        """One bit for each recent step, the latest lowest."""
        self._last_spike = self._last_news = -math.inf
        self._quiet = 0
        """The steps that must follow the last news before a spike is news again."""
        self._told_of_change = False
        self._near: collections.deque[int] = collections.deque(maxlen=thresholds.SPIKES_IN_A_ROW - 1)
        """The last steps whose spikes were near the limit."""
        self._has_begun = False

    def limits(self) -> Figures:
        """The values above which the next step is a spike. They are inf while there is too little history."""
        return self._limits

    def judge(self, step: int, figures: Figures) -> Spike | None:
        for index in (0, 2, 1):
            value, series = figures[index], self._series[index]
            if value is not None and series.limit < value < math.inf:
                return self._spike(step, figures, index, value)
        return None

    def add(self, step: int, figures: Figures, spike: Spike | None, *, skipped: bool) -> None:
        """`spike` is what `judge` gave. A lone spike leaves the limits alone, or it would hide the next one."""
        if not self._has_begun:
            self._begin(step)
        self._spiked = (self._spiked << 1 | (spike is not None)) & ((1 << thresholds.SPIKE_SHARE_STEPS) - 1)
        if spike is not None:
            self._note(spike)
        if skipped:
            return
        for series, value in zip(self._series, figures, strict=True):
            if value is not None and math.isfinite(value):
                series.curve.append((step, value))
                if spike is None or spike.persists:
                    series.learn(value, at_once=spike is not None)
        loss, gradient, norm = self._series
        # A hard batch can take the gradient back up only as far as the loss has come down.
        if figures.loss is not None and loss.typical:
            gradient.fall = norm.fall = loss.start / loss.typical if figures.loss >= 0 else math.inf
        if self._limits != (limits := (loss.limit, gradient.limit, norm.limit)):
            self._limits = Figures(*limits)

    def _begin(self, step: int) -> None:
        self._has_begun = True
        if step >= thresholds.SPIKE_START_STEPS:
            for series in self._series:
                series.start = thresholds.UNTRAINED

    def _is_near(self, figures: Figures) -> bool:
        pairs = zip(figures, self._limits, strict=True)
        return not any(value and limit and value > thresholds.NEAR_SPIKE * limit for value, limit in pairs)

    def _spike(self, step: int, figures: Figures, index: int, value: float) -> Spike:
        series, recent = self._series[index], self._spiked.bit_count()
        run = (1 << (thresholds.SPIKES_IN_A_ROW - 1)) - 1
        persists = self._spiked & run == run or recent + 1 >= thresholds.SPIKE_SHARE * thresholds.SPIKE_SHARE_STEPS
        if len(self._near) == self._near.maxlen and step - self._near[0] < thresholds.NEAR_SPIKE_STEPS:
            persists |= self._is_near(figures)
        due = step - self._last_news > self._quiet or self._is_after_calm(step)
        is_news = due or (persists and not self._told_of_change)
        curve = (*series.curve, (step, value))
        name = Figures._fields[index]
        return Spike(step, name, value, series.high, series.limit, curve, persists, is_news, figures)

    def _is_after_calm(self, step: int) -> bool:
        return step - self._last_spike > thresholds.SPIKE_HISTORY

    def _note(self, spike: Spike) -> None:
        if self._is_after_calm(spike.step):
            self._quiet, self._told_of_change = 0, False
        self._last_spike = spike.step
        if self._is_near(spike.figures):
            self._near.append(spike.step)
        if spike.is_news:
            self._last_news, self._quiet = spike.step, max(2 * self._quiet, thresholds.SPIKE_QUIET_STEPS)
            self._told_of_change |= spike.persists
