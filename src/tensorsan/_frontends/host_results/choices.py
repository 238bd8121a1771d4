"""What a choice ranked, and how near it came to a tie."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorsan._frontends.host_results.arrays import format_of, in_float64, largest
from tensorsan._trace.results import Array

_LEAST_MASK = 1000.0


class Ranking(NamedTuple):
    axis: int
    taken: int | None = 1
    """None for all."""
    descending: bool = True


def margin_of(scores: Array, ranking: Ranking) -> float:
    """The least gap between scores that decides the choice, as a share of the largest score."""
    if not format_of(scores.dtype) or not scores.ndim:
        return math.inf
    values = np.moveaxis(in_float64(scores).real, ranking.axis, -1)
    ranked = np.sort(-values if ranking.descending else values)[..., : ranking.taken and ranking.taken + 1]
    gaps = np.diff(ranked)
    return float(np.min(gaps, initial=math.inf, where=~np.isnan(gaps))) / (largest(ranked) or 1.0)


def centred(scores: Array) -> Array:
    """Masked scores do not count for the mean, unless all are as low."""
    values = in_float64(scores)
    finite = values[np.isfinite(values)]
    unmasked = finite[finite > -_LEAST_MASK]
    counted = unmasked if unmasked.size else finite
    return np.asarray(values - (counted.mean() if counted.size else 0))
