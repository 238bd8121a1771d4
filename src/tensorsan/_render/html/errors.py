"""The page's figures for `compare`: the size of each difference, and the error along the program."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorsan._render import comparison as words
from tensorsan._render import phrases
from tensorsan._render.html.opening import Tile
from tensorsan._render.html.plots import Point
from tensorsan._render.html.scale import LogScale, Tick, pools, rank, spread
from tensorsan._report.comparison import Comparison, ErrorAt

_MOST_POINTS = 400
_TIP_COLUMNS = 400
# Far below float64's rounding, an error would only stretch the axis.
_SMALLEST = 1e-18


@dataclass(frozen=True)
class ErrorCurve:
    points: list[Point]
    """The tone is "nan" above the noise, and "fine" within it."""
    noise: list[float]
    """The band's height at each point."""
    origins: list[Point]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    columns: list[str]
    cells: list[str]
    """With `columns`, what to say of the point that is nearest to each of some strips of equal width."""
    pooled: bool


def tiles(comparison: Comparison) -> Iterator[Tile]:
    for compared in comparison.compared:
        yield Tile(phrases.error(compared.error), f"error in {words.outputs_of(compared)}")
    if comparison.widened_error is not None:
        yield Tile(phrases.error(comparison.widened_error), f"at worst {words.widened(comparison)}")
    yield Tile(f"{comparison.runs:,}", "run in all" if comparison.runs == 1 else "runs in all")


def error_curve(curve: Sequence[ErrorAt]) -> ErrorCurve | None:
    if len(curve) < 2:
        return None
    ordered = sorted(curve, key=lambda each: each.position)
    runs = (ordered[run.start : run.stop] for run in pools(len(ordered), _MOST_POINTS))
    shown = [max(run, key=lambda each: (each.is_origin, each.error > each.noise, rank(each.error))) for run in runs]
    first, last = ordered[0].position, ordered[-1].position
    length = max(last - first, 1)
    heights = [max(height, _SMALLEST) for each in shown for height in (each.error, each.noise) if height > 0]
    # The axis starts below the least error, since its foot stands for no error at all.
    floor = min(heights, default=1.0) / 2
    scale = LogScale.over([floor, *heights], not all(math.isfinite(each.error) for each in shown))
    points = [_point(each, (each.position - first) / length, scale) for each in shown]
    middles = [(left.x + right.x) / 2 for left, right in itertools.pairwise(points)]
    nearest = [bisect.bisect(middles, (strip + 0.5) / _TIP_COLUMNS) for strip in range(_TIP_COLUMNS)]
    return ErrorCurve(
        points=points,
        noise=[scale.share(each.noise) for each in shown],
        origins=[point for point, each in zip(points, shown, strict=True) if each.is_origin],
        x_ticks=[Tick(offset / length, f"{first + offset:,}") for offset in spread(last - first + 1, 6)],
        y_ticks=scale.ticks(),
        columns=[shown[index].label for index in nearest],
        cells=[points[index].tip for index in nearest],
        pooled=len(shown) < len(ordered),
    )


def _point(at: ErrorAt, x: float, scale: LogScale) -> Point:
    tip = f"{phrases.distance(at.error)}; rounding explains {phrases.error(at.noise)}"
    return Point(x, scale.share(at.error), "fine" if at.error <= at.noise else "nan", tip)
