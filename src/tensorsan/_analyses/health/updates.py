"""The update that was made, beside the one that the optimizer's rule wanted."""

from __future__ import annotations

import functools

import numpy as np

from tensorsan._trace.health_records import Floats, WeightSamples

_AGREEMENT = 0.75
"""A rule is the optimizer's if it predicts this share of the moves, each to within this share of its size."""
_FEW = 8


class Update:
    """Its arrays hold a magnitude in float64 for each sampled element. `sum` and `max` give one for each parameter."""

    def __init__(self, samples: WeightSamples) -> None:
        self.samples, self.settings, self.names = samples, samples.settings, samples.names
        self.counts = np.asarray(samples.counts)
        self.sizes = np.asarray(samples.sizes, np.float64)
        self._starts = np.cumsum(self.counts) - self.counts
        self.weight = _magnitudes(samples.before)
        self.made = np.abs(np.subtract(samples.after, samples.before, dtype=np.float64))
        self.gradient = None if samples.gradient is None else _magnitudes(samples.gradient)

    def sum(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self._starts, dtype=np.float64)

    def max(self, values: Floats) -> Floats:
        return np.maximum.reduceat(values, self._starts)

    def total(self, values: Floats) -> Floats:
        """The sum over all of a parameter's elements, for which the sampled ones stand."""
        return np.asarray(self.sum(values) * self.sizes / self.counts)

    def spread(self, of_parameters: Floats) -> Floats:
        return np.repeat(of_parameters, self.counts)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.made.sum()) and (self.gradient is None or np.isfinite(self.gradient.sum())))

    @functools.cached_property
    def gap(self) -> Floats:
        """From each weight to the next larger number of its format."""
        format = self.samples.format
        exponent_only = np.maximum(self.weight, format.smallest_normal).view(np.int64) & (0x7FF << 52)
        return exponent_only.view(np.float64) * format.eps

    @functools.cached_property
    def slack(self) -> Floats:
        """How far rounding and weight decay may move a weight."""
        return self.gap + (self.settings.rate or 0) * self.settings.weight_decay * self.weight

    @functools.cached_property
    def by_rule(self) -> Floats | None:
        """What the rule makes of the moments as they are stored."""
        samples, settings = self.samples, self.settings
        first, second = samples.first_moment, samples.second_moment
        if settings.rate is None:
            return None
        if settings.rule == "sgd":
            direction = first if settings.beta1 else samples.gradient
            if direction is not None and samples.gradient is not None and settings.nesterov:
                direction = samples.gradient + settings.beta1 * direction
            return None if direction is None else settings.rate * _magnitudes(direction)
        if settings.rule != "adam" or first is None or second is None or samples.moment_steps is None:
            return None
        steps = np.asarray(samples.moment_steps, np.float64)
        root = np.sqrt(_magnitudes(second) / self.spread(1 - settings.beta2**steps))
        step = self.spread(settings.rate / (1 - settings.beta1**steps)) * _magnitudes(first) / (root + settings.eps)
        return np.where(np.isfinite(step), step, 0)

    @functools.cached_property
    def wanted(self) -> Floats | None:
        """None unless it was given, or the weights moved as the rule says."""
        if self.samples.wanted is not None:
            return _magnitudes(self.samples.wanted)
        if (step := self.by_rule) is None:
            return None
        agrees = np.abs(self.made - step) <= self.slack + (1 - _AGREEMENT) * step
        # Where the step is below the gap, any small step agrees with it.
        telling = step > 2 * self.gap
        tested = telling if np.count_nonzero(telling) >= _FEW else step > 0
        return step if np.count_nonzero(agrees & tested) >= _AGREEMENT * np.count_nonzero(tested) else None


def _magnitudes(values: Floats) -> Floats:
    return np.abs(values, dtype=np.float64)
