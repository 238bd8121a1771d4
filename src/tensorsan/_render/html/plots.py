"""The charts with a magnitude for their height: the growth of a divergence, and a bar for each layer or tensor."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorsan._render.html.scale import LogScale, Tick, number, pools, rank, spread

_MOST_BARS = 320
_RANGE_BELOW_MEDIAN = 1000
# Where several share a bar, the last of these that any has is shown.
_TONES = ("mask", "wide", "fine", "near", "inf", "nan")


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    tone: str
    tip: str


@dataclass(frozen=True)
class Curve:
    points: list[Point]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def growth_curve(growth: Sequence[tuple[int, float]]) -> Curve | None:
    if len(growth) < 2:
        return None
    steps = sorted({step for step, _ in growth})
    first, length = steps[0], max(steps[-1] - steps[0], 1)
    overflows = not all(math.isfinite(magnitude) for _, magnitude in growth)
    scale = LogScale.over((magnitude for _, magnitude in growth), overflows)
    points = [
        Point(
            (step - first) / length, scale.share(magnitude), tone_of(magnitude), f"{number(magnitude)} at step {step}"
        )
        for step, magnitude in growth
    ]
    x_ticks = [Tick(offset / length, str(first + offset)) for offset in spread(steps[-1] - first + 1, 6)]
    return Curve(points, x_ticks, scale.ticks())


def tone_of(magnitude: float) -> str:
    return "fine" if math.isfinite(magnitude) else "nan" if math.isnan(magnitude) else "inf"


class Bar(NamedTuple):
    name: str
    magnitude: float
    tone: str
    remark: str = ""
    kept: bool = False


@dataclass(frozen=True)
class Profile:
    columns: list[str]
    cells: list[str]
    """What to say of the bar under the pointer, beside its name."""
    paths: dict[str, str]
    """For each tone, its bars in a box that is one unit high and a unit wide for each bar."""
    kept: str
    """The path of the marks under the bars that are to stay in float32."""
    y_ticks: list[Tick]
    limit: Tick | None
    pooled: bool


def profile(bars: Sequence[Bar], limit: float | None = None) -> Profile | None:
    if not bars:
        return None
    # A mask's 3e38 would flatten everything else, so it runs off the top.
    heights = sorted(bar.magnitude for bar in bars if bar.tone != "mask" and 0 < bar.magnitude < math.inf) or [1.0]
    # Nor may an epsilon stretch the axis downwards.
    floor = max(heights[0] / 2, heights[len(heights) // 2] / _RANGE_BELOW_MEDIAN)
    overflows = not all(math.isfinite(bar.magnitude) for bar in bars if bar.tone != "mask")
    scale = LogScale.over([floor, heights[-1], limit], overflows)
    runs = [bars[run.start : run.stop] for run in pools(len(bars), _MOST_BARS)]
    shown = [max(run, key=lambda bar: (_TONES.index(bar.tone), rank(bar.magnitude))) for run in runs]
    width = 1 if len(runs) > _MOST_BARS // 2 else min(0.8, len(runs) / 30)
    paths, kept = defaultdict(list), []
    for index, (run, bar) in enumerate(zip(runs, shown, strict=True)):
        left = f"M{index + (1 - width) / 2:g} 1h{width:g}"
        paths[bar.tone].append(f"{left}v-{max(scale.share(bar.magnitude), 0.005):.3f}h-{width:g}z")
        if any(each.kept for each in run):
            kept.append(f"{left}v-1h-{width:g}z")
    return Profile(
        columns=[bar.name for bar in shown],
        cells=[f"{number(bar.magnitude)} {bar.remark}".strip() for bar in shown],
        paths={tone: "".join(paths[tone]) for tone in _TONES if tone in paths},
        kept="".join(kept),
        y_ticks=scale.ticks(),
        limit=Tick(scale.share(limit), number(limit)) if limit else None,
        pooled=len(runs) < len(bars),
    )
