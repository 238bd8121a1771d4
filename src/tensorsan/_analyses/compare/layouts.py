"""Finds results whose values the other run has too, in another arrangement: permuted, split, joined or batched."""

from __future__ import annotations

import functools

import numpy as np

from tensorsan._analyses.compare.nearest import by_size
from tensorsan._analyses.compare.side import Side, norm, relative
from tensorsan._trace.results import Array

_LEAST_SIZE = 8
_NEIGHBOURS, _ROUNDED_NEIGHBOURS = 3, 32
"""How far a counterpart is looked for in sorted order. Rounding moves it further."""
_MOMENTS = "total", "magnitude", "squares", "max_abs"


class Index:
    """One run's moments and rows, sorted so that the other run can look its own up.

    The results of one op on one line in one step also count together, as the weights of an optimizer's loop do.
    """

    def __init__(self, side: Side) -> None:
        groups: dict[object, int] = {}
        keys = ((result.place, result.op, result.when.step) for result in side.results)
        self.group = np.array([groups.setdefault(key, len(groups)) for key in keys], np.intp)
        moments = np.stack([side.field(name) for name in _MOMENTS], 1)
        joined = np.stack([np.bincount(self.group, each, len(groups)) for each in (*moments.T, side.size)], 1)
        joined[:, 3] = 0
        np.maximum.at(joined[:, 3], self.group, moments[:, 3])
        sizes = np.concatenate([side.size, joined[:, 4].astype(np.int64)])
        moments = np.concatenate([moments, joined[:, :4]])
        self.order = np.argsort(moments[:, 1])
        self.sizes, self.moments = sizes[self.order], moments[self.order]
        rows, owners = _rows_of(side)
        order = np.argsort(rows[:, 0], kind="stable")
        self.rows, self.owners = rows[order], owners[order]


class Moments:
    """Looks up each result's sums and extreme, which no order of its elements changes."""

    def __init__(self, index: Index, other: Index) -> None:
        errors = np.full(len(index.sizes), np.inf)
        for ours, theirs in by_size(index.sizes, other.sizes):
            own, others = index.moments[ours], other.moments[theirs]
            place = np.searchsorted(others[:, 1], own[:, 1])
            near = (others[np.clip(place + offset, 0, len(theirs) - 1)] for offset in range(-_NEIGHBOURS, _NEIGHBOURS))
            errors[ours] = functools.reduce(np.minimum, (_error_of_moments(own, each) for each in near))
        errors[(index.sizes < _LEAST_SIZE) | (index.moments[:, 2] == 0)] = np.inf
        errors[index.order] = errors.copy()
        count = len(index.group)
        self.error: Array = np.minimum(errors[:count], errors[count:][index.group])
        """Of each result, alone or with its group."""


def have_same_moments(one: np.void, other: np.void, tolerance: float) -> bool:
    ours, theirs = (np.array([[each[name] for name in _MOMENTS]]) for each in (one, other))
    return bool(_error_of_moments(ours, theirs)[0] <= tolerance)


def nearest_by_moments(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """For each of some sketches: which of the others is nearest in any order of its elements, and how near."""
    own, others = (np.stack([each[name] for name in _MOMENTS], 1) for each in (ours, theirs))
    order = np.argsort(others[:, 1])
    place = np.searchsorted(others[order, 1], own[:, 1])
    reach = min(len(order), _ROUNDED_NEIGHBOURS)
    near = order[np.clip(place + np.arange(-reach, reach)[:, None], 0, len(order) - 1)]
    errors = np.stack([_error_of_moments(own, others[each]) for each in near])
    return near[errors.argmin(0), np.arange(len(own))], errors.min(0)


def _error_of_moments(ours: Array, theirs: Array) -> Array:
    scale = np.abs(ours)
    scale[:, 0] = np.sqrt(ours[:, 2])
    found: Array = relative(np.abs(ours - theirs), scale, 0.0).max(1) / 2
    return found


class Rows:
    """Looks up each row of a run among all rows of the other, whatever tensors hold them."""

    def __init__(self, index: Index, other: Index) -> None:
        ours, theirs, self._owners, self._results = index.rows, other.rows, index.owners, len(index.group)
        self._nearest_in, self._error = np.zeros(len(ours), np.intp), np.full(len(ours), np.inf)
        place, size = np.searchsorted(theirs[:, 0], ours[:, 0]), norm(ours)
        for offset in range(-_NEIGHBOURS, _NEIGHBOURS) if len(theirs) else ():
            candidates = np.clip(place + offset, 0, len(theirs) - 1)
            error = norm(ours - theirs[candidates]) / size / 4
            nearer = error < self._error
            self._error[nearer], self._nearest_in[nearer] = error[nearer], other.owners[candidates[nearer]]
        self._found = np.zeros(len(ours), bool)
        self._other_rows = np.bincount(other.owners, minlength=len(other.group))

    def share_within(self, tolerance: Array) -> Array:
        """Of each result's rows: those that the other run has."""
        self._found = self._error <= tolerance[self._owners]
        counts = np.bincount(self._owners, minlength=self._results)
        share: Array = np.bincount(self._owners, self._found, self._results) / np.maximum(counts, 1)
        return share

    def holds_one_of(self, theirs: Array) -> Array:
        """Whether each result seems to hold all rows of one of the other run's results that are marked."""
        counts = np.bincount(self._owners, self._found, self._results)
        hits = self._found & theirs[self._nearest_in] & (self._other_rows[self._nearest_in] <= counts[self._owners])
        found: Array = np.bincount(self._owners, hits, self._results) > 0
        return found


def _rows_of(side: Side) -> tuple[Array, Array]:
    """Without those that are zero, masked or of integers, which are alike by chance."""
    rows = side.tape.rows
    if not rows:
        return np.empty((0, 3), np.float32), np.empty(0, np.intp)
    values = np.concatenate(list(rows.values()))
    owners = np.repeat(np.array(list(rows), np.intp), [len(each) for each in rows.values()])
    largest = np.abs(values).max(1)
    masked = side.field("skipped")[owners] > 0
    kept = (largest > 1e-18) & (largest < 1e18) & ~masked & side.floats[owners]
    return values[kept], owners[kept]
