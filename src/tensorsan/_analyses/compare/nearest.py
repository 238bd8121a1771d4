"""Finds each sketch's nearest among those of the other run, in time that grows linearly with their number."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from tensorsan._analyses.compare.side import norm
from tensorsan._trace.results import Array

_BLOCK = 128
_BAND = 512
"""How many of the other run's results of one size are searched around the place where the last ones were found."""
_NEIGHBOURS = 2

Sums = Callable[[Array], Array]


def by_size(sizes: Array, other_sizes: Array) -> Iterator[tuple[Array, Array]]:
    """The positions of each size that both have, in order."""
    order, other_order = np.argsort(sizes, kind="stable"), np.argsort(other_sizes, kind="stable")
    ours, theirs = sizes[order], other_sizes[other_order]
    for size in np.intersect1d(ours, theirs):
        yield (
            order[slice(*np.searchsorted(ours, [size, size + 1]))],
            other_order[slice(*np.searchsorted(theirs, [size, size + 1]))],
        )


def nearest(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """For each row of `ours`: the row of `theirs` that is nearest, and its distance."""
    if len(theirs) <= _BAND:
        found = np.concatenate([_search(ours[at : at + 8192], theirs) for at in range(0, len(ours), 8192)])
        return found, norm(ours - theirs[found])
    found, distance = _alike_in_one_sum(ours, theirs)
    is_equal = distance <= 1e-4 * norm(ours)
    centre, pace = 0.0, len(theirs) / len(ours)
    for start in range(0, len(ours), _BLOCK):
        block = slice(start, start + _BLOCK)
        if is_equal[block].all():
            centre = float(np.median(found[block])) + pace * _BLOCK
            continue
        if is_equal[block].sum() > _BLOCK // 4:
            centre = float(np.median(found[block][is_equal[block]]))
        first = int(np.clip(centre - _BAND // 2, 0, len(theirs) - _BAND))
        in_band = first + _search(ours[block], theirs[first : first + _BAND])
        apart = norm(ours[block] - theirs[in_band])
        nearer = apart < distance[block]
        found[block][nearer], distance[block][nearer] = in_band[nearer], apart[nearer]
        near = apart < 0.5 * norm(ours[block])
        centre = (float(np.median(in_band[near])) if near.sum() > _BLOCK // 4 else centre) + pace * _BLOCK
    return found, distance


def _search(ours: Array, theirs: Array) -> Array:
    # One product gives a.b - b.b / 2, which is largest for the nearest b.
    halves = np.einsum("ij,ij->i", theirs, theirs) / -2
    found: Array = (np.column_stack([ours, np.ones(len(ours))]) @ np.column_stack([theirs, halves]).T).argmax(1)
    return found


def _alike_in_one_sum(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """Equal values lie side by side once sorted, wherever in their runs they were computed."""
    weights = np.cos(np.arange(ours.shape[1]))
    keys = theirs @ weights
    order = np.argsort(keys, kind="stable")
    place = np.searchsorted(keys[order], ours @ weights)
    found, distance = np.zeros(len(ours), np.intp), np.full(len(ours), np.inf)
    for offset in range(-_NEIGHBOURS, _NEIGHBOURS):
        candidates = order[np.clip(place + offset, 0, len(order) - 1)]
        for start in range(0, len(ours), 8192):
            block = slice(start, start + 8192)
            apart = norm(ours[block] - theirs[candidates[block]])
            nearer = apart < distance[block]
            found[block][nearer], distance[block][nearer] = candidates[block][nearer], apart[nearer]
    return found, distance
