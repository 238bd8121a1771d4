"""The charts that are grids of cells: magnitude by layer and step, and where in a tensor the damage lies."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from tensorsan._render import phrases
from tensorsan._render.html.scale import LogScale, Tick, number, percent, pools, rank, spread
from tensorsan._report import Damage, Magnitudes

_MOST_ROWS = 240
_MOST_COLUMNS = 256
_SHADES = 24
_LINE_PIXELS = 16
_TALLEST_PIXELS = 640


@dataclass(frozen=True)
class Grid:
    rows: list[str]
    columns: list[str]
    cells: list[list[str]]
    """What to say of the cell under the pointer, beside the names of its row and column."""
    paths: dict[str | float, str]
    """The SVG path of all cells of one paint, which is a tone or a share of the colour ramp."""
    row_ticks: list[Tick]
    column_ticks: list[Tick]
    pixels: int


@dataclass(frozen=True)
class HeatMap:
    what: str
    grid: Grid
    legend: list[Tick]
    pooled: bool


def heat_map(magnitudes: Magnitudes) -> HeatMap | None:
    counted = [(name, row) for name, row in zip(magnitudes.layers, magnitudes.values, strict=False) if row]
    layers, steps = pools(len(counted), _MOST_ROWS), pools(len(magnitudes.steps), _MOST_COLUMNS)
    if not layers or not steps:
        return None
    values = [
        [
            max((value for at in pool for value in counted[at][1][run.start : run.stop]), key=rank, default=None)
            for run in steps
        ]
        for pool in layers
    ]
    scale = LogScale.over(value for row in values for value in row)
    names = [phrases.module(name) or "the model" for name, _ in counted]
    pixels = min(_TALLEST_PIXELS, len(layers) * (_LINE_PIXELS + 10 * (len(layers) < 16)))
    grid = Grid(
        rows=[_between(names[pool[0]], names[pool[-1]]) for pool in layers],
        columns=[f"step {_between(magnitudes.steps[run[0]], magnitudes.steps[run[-1]])}" for run in steps],
        cells=[["not counted" if value is None else number(value) for value in row] for row in values],
        paths=_paths([[_heat(value, scale) for value in row] for row in values]),
        row_ticks=_ticks([names[pool[0]] for pool in layers], pixels // _LINE_PIXELS),
        column_ticks=_ticks([str(magnitudes.steps[run[0]]) for run in steps], 6),
        pixels=pixels,
    )
    pooled = len(layers) < len(counted) or len(steps) < len(magnitudes.steps)
    return HeatMap(magnitudes.what, grid, scale.ticks(), pooled)


def _heat(value: float | None, scale: LogScale) -> str | float | None:
    if value is None:
        return None
    if not math.isfinite(value):
        return "nan" if math.isnan(value) else "inf"
    return round(scale.share(value) * _SHADES) / _SHADES


def damage_map(damage: Damage | None) -> Grid | None:
    if not damage or not damage.cells or not damage.shape or min(damage.shape) < 1 or math.prod(damage.shape) == 1:
        return None
    *leading, last = damage.shape
    runs = pools(math.prod(leading), len(damage.cells))
    spans = pools(last, min(map(len, damage.cells)))
    shares = [row[: len(spans)] for row in damage.cells[: len(runs)]]
    if not spans:
        return None
    pixels = max(32, min(208, len(runs) * max(10, min(32, 360 // len(spans)))))
    return Grid(
        rows=[_between(_row_name(run[0], leading), _row_name(run[-1], leading)) for run in runs],
        columns=[f"index {_between(span[0], span[-1])} of the last axis" for span in spans],
        cells=[[f"{percent(share)} not finite" if share else "all finite" for share in row] for row in shares],
        # One bad value in a million must still be seen.
        paths=_paths([[round(0.5 + min(share, 1) / 2, 1) if share > 0 else None for share in row] for row in shares]),
        row_ticks=_ticks([_row_name(run[0], leading) for run in runs], min(4, pixels // 24)) if leading else [],
        column_ticks=_ticks([str(span[0]) for span in spans], 4),
        pixels=pixels,
    )


def _row_name(row: int, leading: Sequence[int]) -> str:
    index = [":"]
    for length in reversed(leading):
        row, at = divmod(row, length)
        index.insert(0, str(at))
    return f"[{', '.join(index)}]"


def _between(first: object, last: object) -> str:
    return str(first) if first == last else f"{first} to {last}"


def _ticks(labels: list[str], most: int) -> list[Tick]:
    return [Tick((index + 0.5) / len(labels), labels[index]) for index in spread(len(labels), most)]


def _paths(paints: Sequence[Sequence[str | float | None]]) -> dict[str | float, str]:
    paths: dict[str | float, list[str]] = defaultdict(list)
    for y, row in enumerate(paints):
        x = 0
        for paint, run in groupby(row):
            width = len(list(run))
            if paint is not None:
                paths[paint].append(f"M{x} {y}h{width}v1h-{width}z")
            x += width
    return {paint: "".join(parts) for paint, parts in paths.items()}
