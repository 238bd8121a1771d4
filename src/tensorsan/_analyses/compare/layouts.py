"""Finds results whose values the other run has too, in another arrangement: permuted, split, joined or batched."""

from __future__ import annotations

import numpy as np

from tensorsan._analyses.compare.nearest import by_size
from tensorsan._analyses.compare.side import Side, norm
from tensorsan._trace.results import Array

_LEAST_SIZE = 8
_NEIGHBOURS = 3
_MOMENTS = "total", "magnitude", "squares", "max_abs"


def same_moments(side: Side, other: Side, tolerance: Array) -> Array:
    """Whether each result's sums and extreme, which no order changes, are those of the other run's.

    The results of one op on one line in one step also count together, as the weights of an optimizer's loop do.
    """
    (sizes, moments, members), (other_sizes, other_moments, _) = _with_groups(side), _with_groups(other)
    allowed = np.concatenate([tolerance, [tolerance[each].max() for each in members]])
    matches = np.zeros(len(sizes), bool)
    for ours, theirs in by_size(sizes, other_sizes):
        theirs = theirs[np.argsort(other_moments[theirs, 1])]
        place = np.searchsorted(other_moments[theirs, 1], moments[ours, 1])
        for offset in range(-_NEIGHBOURS, _NEIGHBOURS):
            candidates = theirs[np.clip(place + offset, 0, len(theirs) - 1)]
            matches[ours] |= _are_alike(moments[ours], other_moments[candidates], allowed[ours])
    matches &= (sizes >= _LEAST_SIZE) & (moments[:, 2] > 0)
    found = matches[: len(side)].copy()
    for group in np.flatnonzero(matches[len(side) :]):
        found[members[group]] = True
    return found


def have_same_moments(one: np.void, other: np.void, tolerance: float) -> bool:
    ours, theirs = (np.array([[each[name] for name in _MOMENTS]]) for each in (one, other))
    return bool(_are_alike(ours, theirs, np.array([tolerance]))[0])


def _are_alike(ours: Array, theirs: Array, tolerance: Array) -> Array:
    scale = np.abs(ours)
    scale[:, 0] = np.sqrt(ours[:, 2])
    found: Array = (np.abs(ours - theirs) <= 2 * tolerance[:, None] * scale).all(1)
    return found


def _with_groups(side: Side) -> tuple[Array, Array, list[list[int]]]:
    groups: dict[object, list[int]] = {}
    for position, result in enumerate(side.results):
        groups.setdefault((result.place, result.op, result.when.step), []).append(position)
    members = [each for each in groups.values() if len(each) > 1]
    moments = np.stack([side.field(name) for name in _MOMENTS], 1)
    joined = [[*moments[each, :3].sum(0), moments[each, 3].max()] for each in members]
    sizes = np.concatenate([side.size, np.array([side.size[each].sum() for each in members], np.int64)])
    return sizes, np.concatenate([moments, np.reshape(joined, (-1, len(_MOMENTS)))]), members


class Rows:
    """Looks up each row of a run among all rows of the other, whatever tensors hold them."""

    def __init__(self, side: Side, other: Side, tolerance: Array) -> None:
        (ours, self._owners), (theirs, other_owners) = _rows_of(side), _rows_of(other)
        self._found_in = np.full(len(ours), -1)
        if len(ours) and len(theirs):
            order = np.argsort(theirs[:, 0], kind="stable")
            place = np.searchsorted(theirs[order, 0], ours[:, 0])
            allowed = 4 * tolerance[self._owners] * norm(ours)
            for offset in range(-_NEIGHBOURS, _NEIGHBOURS):
                candidates = order[np.clip(place + offset, 0, len(order) - 1)]
                equal = norm(ours - theirs[candidates]) <= allowed
                self._found_in[equal] = other_owners[candidates[equal]]
        counts = np.bincount(self._owners, minlength=len(side))
        self.share: Array = np.bincount(self._owners, self._found_in >= 0, len(side)) / np.maximum(counts, 1)
        """Of each result's rows."""

    def found_in_any_of(self, theirs: Array) -> Array:
        """Whether each result has a row that was found in one of the other run's results that are marked."""
        hits = (self._found_in >= 0) & theirs[self._found_in]
        found: Array = np.bincount(self._owners, hits, len(self.share)) > 0
        return found


def _rows_of(side: Side) -> tuple[Array, Array]:
    """Without those that are zero or masked, which say nothing."""
    rows = side.tape.rows
    if not rows:
        return np.empty((0, 3), np.float32), np.empty(0, np.intp)
    values = np.concatenate(list(rows.values()))
    owners = np.repeat(np.array(list(rows), np.intp), [len(each) for each in rows.values()])
    largest = np.abs(values).max(1)
    masked = side.field("skipped")[owners] > 0
    kept = (largest > 0) & (largest < 1e18) & ~masked
    return values[kept], owners[kept]
