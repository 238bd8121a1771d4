"""Placing and spelling magnitudes, and pooling more of them than a chart has room for."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

_MOST_TICKS = 6
_FINITE_SHARE = 0.86


@dataclass(frozen=True)
class Tick:
    share: float
    """How far along its axis it is, from 0 to 1."""
    label: str


@dataclass(frozen=True)
class LogScale:
    """From one power of ten to another."""

    low: int
    high: int
    overflows: bool = False
    """Whether the top of the axis is set apart for what is not finite."""

    @classmethod
    def over(cls, magnitudes: Iterable[float | None], overflows: bool = False) -> LogScale:
        drawable = [magnitude for magnitude in magnitudes if magnitude and 0 < magnitude < math.inf] or [1.0]
        return cls(math.floor(math.log10(min(drawable))), math.floor(math.log10(max(drawable))) + 1, overflows)

    def share(self, magnitude: float) -> float:
        """Zero lies at the bottom, and what is not finite at the top."""
        if not magnitude < math.inf:
            return 1.0
        return self._share_of_power(math.log10(magnitude)) if magnitude > 0 else 0.0

    def _share_of_power(self, power: float) -> float:
        share = (min(max(power, self.low), self.high) - self.low) / (self.high - self.low)
        return share * _FINITE_SHARE if self.overflows else share

    def ticks(self) -> list[Tick]:
        stride = math.ceil((self.high - self.low) / _MOST_TICKS)
        powers = [power for power in range(self.low, self.high + 1) if power % stride == 0]
        ticks = [Tick(self._share_of_power(power), _power_of_ten(power)) for power in powers]
        return [*ticks, Tick(1.0, "not finite")] if self.overflows else ticks


def _power_of_ten(power: int) -> str:
    return number(10.0**power) if -3 <= power <= 4 else f"1e{power}"


def number(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
    if 999 < abs(value) < 1e6:
        return f"{value:,.0f}"
    digits, _, power = f"{value:.3g}".partition("e")
    return f"{digits}e{int(power)}" if power else digits


def percent(share: float) -> str:
    """Never "0%" for some, nor "100%" for most."""
    if 0 < share < 1e-4 or 0.999 < share < 1:
        return "<0.01%" if share < 0.5 else ">99.9%"
    return f"{share * 100:.3g}%" if share >= 0.01 else f"{share * 100:.2g}%"


def rank(magnitude: float | None) -> tuple[bool, float]:
    """A key that puts NaN above Inf, and what was not counted below zero."""
    if magnitude is None:
        return False, -1.0
    return (True, 0.0) if math.isnan(magnitude) else (False, abs(magnitude))


def pools(length: int, most: int) -> list[range]:
    """Cut `range(length)` into at most `most` runs of nearly one length."""
    count = min(length, most)
    return [range(*ends) for ends in pairwise(length * index // max(count, 1) for index in range(count + 1))]


def spread(length: int, most: int) -> list[int]:
    """At most `most` evenly spaced indices below `length`, for labels."""
    return list(range(0, length, max(1, math.ceil(length / most))))
