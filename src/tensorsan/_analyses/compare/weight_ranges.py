"""Tells from a weight's codes whether its scales are larger than it needs. Unlike data, it never grows into them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorsan._trace.results import Array

_LEAST_USED = 0.45
"""A scale that is a power of two may leave half of the range unused, and so does `reduce_range`."""
_HALVES = 2.0 ** np.arange(7)
_FULL_REACHES = np.concatenate([_HALVES - 0.5, _HALVES - 1, [8]])
"""The largest codes, before rounding, that quantizers with fewer than 8 bits aim at."""
_EXACT = 0.005
"""Their scales may be in bfloat16."""
_LEAST_ROUNDING = 0.25
"""In steps. A weight that is nearer to its codes is on their grid already."""
_INT4_LEVELS, _INT8_REACH = 16, 127


class Reach(NamedTuple):
    """How far a weight's codes go from their zero point, in steps."""

    usual: float
    """Over its groups of one scale, weighted by their errors."""
    levels: int
    is_full: bool
    """Whether it was made to span a range of fewer bits."""


def reach_of(codes: Array, exact: Array, scale: Array | float, zero: Array | float, groups: Array) -> Reach:
    """`exact` has the codes before rounding. The last three are flat."""
    centred, off, levels = exact.ravel() - zero, (exact - codes).ravel(), int(np.ptp(codes)) + 1
    errors = np.bincount(groups, np.square(off * scale))
    if not (errors.sum() > 0 and abs(off).max() > _LEAST_ROUNDING):
        return Reach(0.0, levels, is_full=True)
    high, low = np.zeros(len(errors)), np.zeros(len(errors))
    np.maximum.at(high, groups, centred)
    np.minimum.at(low, groups, centred)
    reach = np.maximum(high, -low)
    # An asymmetric quantizer fits the whole span, and a symmetric one the larger half, perhaps to the lowest code.
    fits = _is_among((high - low) / 2, _FULL_REACHES) | _is_among(reach, _FULL_REACHES)
    fits |= _is_among(reach, _HALVES[levels == 2 * _HALVES])
    clips = abs(off).max() > 0.6 and np.isin(2 * _HALVES - levels, (0, 1)).any()
    usual = float(np.sqrt(errors @ np.square(reach) / errors.sum()))
    return Reach(usual, levels, bool(errors @ fits > errors.sum() / 2 or clips))


def least_used(reaches: dict[int, Reach]) -> tuple[int, float] | None:
    """The weight that uses too little of its range, and that share. The range has 8 bits if any weight needs over 4."""
    levels = max((each.levels for each in reaches.values()), default=0)
    whole = _INT8_REACH if levels > _INT4_LEVELS else levels / 2
    used = {at: each.usual / whole for at, each in reaches.items() if not each.is_full}
    return min((each for each in used.items() if each[1] < _LEAST_USED), key=lambda each: each[1], default=None)


def _is_among(values: Array, marks: Array) -> Array:
    return np.asarray((abs(values[:, None] - marks) <= _EXACT * marks).any(1))
