"""The largest magnitude of each gradient and weight over the last steps, and where they began to grow."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsan._analyses.growth import Growth, History
from tensorsan._report import Magnitudes, Report
from tensorsan._trace.records import LayerPeaks, Record
from tensorsan._trace.session import Analysis

_STEPS_KEPT = 256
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
        """For each step, over all that were finite."""
        for row in self._rows[kind]:
            if len(finite := row.peaks[np.isfinite(row.peaks)]):
                yield row.step, float(finite.max())

    def magnitudes(self) -> tuple[Magnitudes, ...]:
        return tuple(self._table(kind) for kind in ("gradient", "weight") if self._rows[kind])

    def first_to_grow(self) -> Growth | None:
        """The gradient whose divergence began first; of several, the one that rose most at that step."""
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
