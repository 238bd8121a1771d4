"""The small numbers that a fix may name: those that survive in a format, at the magnitude where they are used."""

from __future__ import annotations

from tensorsan.formats import Format

_POWERS_OF_TEN = (1e-12, 1e-9, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)


def above_zero(format: Format, power: float = 0.0) -> float:
    """The least usual epsilon that the format holds to a few bits, and whose given power it holds too."""
    usable = (each for each in _POWERS_OF_TEN if each >= 8 * format.smallest_subnormal)
    return next((each for each in usable if abs(power) < 16 and each**power < format.max), _POWERS_OF_TEN[-1])


def below_one(format: Format) -> float:
    """The least usual margin for which 1 - margin is not 1."""
    return next((each for each in _POWERS_OF_TEN if each >= format.eps), _POWERS_OF_TEN[-1])


def text(epsilon: float) -> str:
    """As one would write it: 1e-4, and neither 0.0001 nor 1e-04."""
    digits, _, exponent = f"{epsilon:.2e}".partition("e")
    return f"{float(digits):g}e{int(exponent)}"
