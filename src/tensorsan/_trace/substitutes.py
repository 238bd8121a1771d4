"""Hands values from one run to another, which goes on from them and so leaves a quantization's error behind."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tensorsan._trace import thresholds
from tensorsan._trace.output_values import on_host
from tensorsan._trace.results import Array, Recording, ResultTape, Substitute, Substituted, Trend

_FEW_GROUPS = 8


class Substitutes:
    """Each process has files of its own, and a rank knows its counterpart's by their values."""

    def __init__(self, recording: Recording, tape: ResultTape) -> None:
        self._tape, self._folder, self._kept = tape, Path(recording.folder), set(recording.kept)
        self._planned = {each.result: each for each in recording.substitutes}
        self._to_hold = {result for each in recording.substitutes for result in each.earlier}
        self._held: dict[int, Array] = {}

    def note(self, result: int, values: Any) -> None:
        if result in self._kept:
            (folder := self._folder / str(os.getpid())).mkdir(exist_ok=True)
            self._tape.kept_in = str(folder)
            np.save(folder / f"{result}.npy", _compact(on_host(values)))
        if result in self._to_hold:
            self._held[result] = on_host(values).astype(np.float64)

    def is_due(self) -> bool:
        """Whether the next result on the tape is to be replaced."""
        return len(self._tape.results) in self._planned

    def in_place_of(self, values: Any) -> Array | None:
        """The other run's values for the next result. None if it has none that are near."""
        plan, ours = self._planned[len(self._tape.results)], on_host(values).astype(np.float64)
        earlier = {at: self._held.pop(at) for at in plan.earlier if at in self._held}
        runs = filter(None, (self._candidates(plan, folder, ours) for folder in self._folder.iterdir()))
        candidates = min(runs, key=lambda run: min(_norm(ours - each) for each in run.values()), default=None)
        if candidates is None:
            return None
        nearest = min(candidates.values(), key=lambda each: _norm(ours - each))
        tied = {at: each for at, each in candidates.items() if _norm(each - nearest) <= plan.tie * _norm(nearest)}
        taken = max(tied)
        theirs, error = tied[taken], ours - tied[taken]
        if not _norm(error) < thresholds.NEAR_MISS * _norm(theirs):
            return None
        own = {at: each.reshape(ours.shape) for at, each in earlier.items() if each.size == ours.size}
        steps = dict(_steps(own | {plan.result: ours})), dict(_steps(tied))
        patterns = (
            ("scale", plan.result, theirs),
            ("shift", plan.result, np.ones_like(theirs)),
            *(("own step", at, step) for at, step in _unshared(*steps)),
            *(("their step", at, -step) for at, step in _unshared(*steps[::-1])),
        )
        trends = tuple(
            Trend(name, at, *_regress(error, each), _norm(each) / _norm(theirs))
            for name, at, each in patterns
            if each.any()
        )
        self._tape.substituted[plan.result] = Substituted(taken, _norm(error) / _norm(theirs), trends)
        return theirs.reshape(tuple(values.shape))

    @staticmethod
    def _candidates(plan: Substitute, folder: Path, ours: Array) -> dict[int, Array]:
        found = {at: np.load(path) for at in plan.candidates if (path := folder / f"{at}.npy").exists()}
        return {at: each.reshape(ours.shape).astype(np.float64) for at, each in found.items() if each.size == ours.size}


def _compact(values: Array) -> Array:
    if values.dtype.kind in "iu":
        return values
    with np.errstate(over="ignore"):
        wide, narrow = values.astype(np.float64), values.astype(np.float32)
    return narrow if (narrow == wide).all() else wide


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values))


def _steps(values: dict[int, Array]) -> Iterator[tuple[int, Array]]:
    return ((after, values[after] - values[before]) for before, after in itertools.pairwise(sorted(values)))


def _unshared(steps: dict[int, Array], others: dict[int, Array]) -> Iterator[tuple[int, Array]]:
    """A step that both runs take, such as adding a bias, differs only by the error of what it is taken from."""
    for at, step in steps.items():
        if all(_norm(step - other) > _norm(step) / 4 for other in others.values()):
            yield at, step


def _regress(error: Array, pattern: Array) -> tuple[float, float]:
    """The slope of an error on a pattern, and its standard error.

    A weight's rounding is shared by all of a channel, and an input's by all of a row. So the elements are summed
    along each axis in turn and across it, and the least certain of these groupings counts.
    """
    error, pattern = error.squeeze(), pattern.squeeze()
    weight = float(np.square(pattern).sum())
    slope = float((error * pattern).sum()) / weight
    if error.ndim < 2:
        return slope, math.inf
    rest, errors = (error - slope * pattern) * pattern, []
    axes = [axis for axis in range(rest.ndim) if rest.shape[axis] >= _FEW_GROUPS or axis == rest.ndim - 1]
    for summed in ((-1,), *(tuple(each for each in range(rest.ndim) if each != axis) for axis in axes)):
        # The slope fits a group that has most of the pattern, so that group's residual understates its error.
        sums = rest.sum(summed) / np.maximum(1 - np.square(pattern).sum(summed) / weight, 1e-12)
        # A few groups tell little of their own spread.
        errors.append(_norm(sums) * (1 + _FEW_GROUPS / (sums.size - 1) ** 1.5))
    return slope, max(errors) / weight
