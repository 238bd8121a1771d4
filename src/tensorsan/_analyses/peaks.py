"""The largest magnitude of each gradient and weight over the last steps, and where they began to grow."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsan._analyses.growth import Curve, Growth, History, leap
from tensorsan._report import Magnitudes, Report
from tensorsan._trace.records import LayerPeaks, Record
from tensorsan._trace.session import Analysis

_STEPS_KEPT = 256
_STEPS_COMPARED = 32
_GROWTH_OF_A_GRADIENT = 1000.0
KINDS = "loss", "gradient", "weight"


class _Row(NamedTuple):
    step: int
    names: Sequence[str]
    peaks: Any
    scale: float


class Peaks:
    def __init__(self) -> None:
        self._rows: dict[str, collections.deque[_Row]] = {kind: collections.deque(maxlen=_STEPS_KEPT) for kind in KINDS}
        self.skipped: collections.deque[int] = collections.deque(maxlen=_STEPS_KEPT)
        """Spikes whose update was held back, and which so cannot have wrecked the run."""

    def add(self, kind: str, step: int, names: Sequence[str], peaks: Sequence[float], scale: float = 1.0) -> None:
        """A peak is NaN or Inf if any value was. `scale` is a loss scale that they carry. A step's last row counts."""
        rows = self._rows[kind]
        if rows and rows[-1].names == names:
            names = rows[-1].names
        if rows and rows[-1].step == step:
            rows.pop()
        if names:
            rows.append(_Row(step, names, np.array(peaks), scale))

    def largest(self, kind: str) -> Iterator[tuple[int, float]]:
        """For each step, over all that were finite, and without the loss scale."""
        for row in self._rows[kind]:
            if len(finite := row.peaks[np.isfinite(row.peaks)]):
                yield row.step, float(finite.max()) / row.scale

    def magnitudes(self) -> tuple[Magnitudes, ...]:
        return tuple(self._table(kind) for kind in ("gradient", "weight") if self._rows[kind])

    def moves(self) -> Curve:
        """For each step, by what share of their size the weights' peaks had moved since the one before."""
        last: dict[tuple[str, ...], Any] = {}
        found = []
        for row in self._rows["weight"]:
            # Several optimizers take turns, each with its own weights.
            before, last[tuple(row.names)] = last.get(tuple(row.names)), row.peaks
            if before is not None:
                finite = np.isfinite(row.peaks) & np.isfinite(before)
                if size := float(before[finite].sum()):
                    found.append((row.step, float(np.abs(row.peaks[finite] - before[finite]).sum()) / size))
        return found

    def excess_of_gradients(self, step: int) -> dict[str, float]:
        """Each gradient's peak at that step, as a multiple of its median in the steps before."""
        rows = self._rows["gradient"]
        if not rows or (now := rows[-1]).step != step:
            return {}
        before = [row.peaks / row.scale for row in list(rows)[-_STEPS_COMPARED:-1] if row.names == now.names]
        usual = np.median(before, axis=0) if before else np.zeros(len(now.names))
        pairs = zip(now.names, (now.peaks / now.scale).tolist(), usual.tolist(), strict=True)
        return {name: peak / median for name, peak, median in pairs if 0 < median < math.inf and peak < math.inf}

    def bad_batch(self, losses: Curve = ()) -> Growth | None:
        """The growth that one batch set off, if the run has not come back from it."""
        if losses := losses or self._trained_on("loss"):
            return leap("the loss", losses, self.moves)
        return leap("the largest gradient", self._trained_on("gradient"), self.moves)

    def first_to_grow(self) -> Growth | None:
        """The gradient whose divergence began first; of several, the one that rose most at that step.

        If a bad batch set it off, that growth instead.
        """
        if growth := self.bad_batch():
            return growth
        table = self._table("gradient")
        growths = []
        for layer, values in zip(table.layers, table.values, strict=True):
            history = History(layer, _GROWTH_OF_A_GRADIENT)
            for step, value in zip(table.steps, values, strict=True):
                if value is not None and math.isfinite(value):
                    history.add(step, value)
            if growth := history.divergence():
                growths.append(growth)
        return min(growths, key=lambda each: (each.curve[0][0], each.curve[0][1] / each.curve[1][1]), default=None)

    def _trained_on(self, kind: str) -> Curve:
        return [(step, peak) for step, peak in self.largest(kind) if step not in self.skipped]

    def _table(self, kind: str) -> Magnitudes:
        rows = self._rows[kind]
        columns = [
            {name: _rounded(peak / row.scale) for name, peak in zip(row.names, row.peaks.tolist(), strict=True)}
            for row in rows
        ]
        layers = tuple(dict.fromkeys(name for column in columns for name in column))
        values = tuple(tuple(column.get(layer) for column in columns) for layer in layers)
        return Magnitudes(kind, layers, tuple(row.step for row in rows), values)


class PeakHistory(Analysis):
    def __init__(self) -> None:
        self._peaks = Peaks()

    def take(self, record: Record) -> None:
        if isinstance(record, LayerPeaks):
            self._peaks.add(record.kind, record.step, record.names, record.peaks)

    def add_to(self, report: Report) -> Report:
        return dataclasses.replace(report, magnitudes=self._peaks.magnitudes())


def _rounded(peak: float) -> float:
    """Three digits draw the same picture in a small report. With the one NaN object, a report equals its copy."""
    return math.nan if math.isnan(peak) else float(f"{peak:.3g}")
