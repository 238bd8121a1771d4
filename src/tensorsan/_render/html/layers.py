"""What the page shows of a headroom report."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorsan._render import phrases
from tensorsan._render.headroom import gravest_first
from tensorsan._render.html.opening import Tile
from tensorsan._render.html.plots import Bar, Profile, profile
from tensorsan._render.html.scale import LogScale, number, percent, rank
from tensorsan._render.html.table import Table, column, counts, magnitudes, table, words
from tensorsan._render.op_names import op_label
from tensorsan._report import Report
from tensorsan._report.headroom import Headroom, Layer

_MARGIN = 2
_REMARKS = {
    "mask": "a harmless mask",
    "wide": "computed in float32 anyway",
    "inf": "over the limit",
    "near": f"within {_MARGIN}x of the limit",
    "fine": "",
}


def headroom_tiles(headroom: Headroom) -> Iterator[Tile]:
    if headroom.plain_error is not None:
        yield _error_tile(headroom.plain_error, f"error with nothing kept ({headroom.conversion})", headroom)
    if headroom.keep and headroom.error is not None:
        yield _error_tile(headroom.error, f"error with {len(headroom.keep):,} kept in float32", headroom)
    if headroom.converted is not None:
        yield Tile(percent(headroom.converted), f"of the matrix weights in {headroom.dtype}")
    if headroom.batches:
        held_out = f"{headroom.held_out:,} held out" if headroom.held_out else "none held out"
        yield Tile(f"{headroom.batches:,}", phrases.join("batch" if headroom.batches == 1 else "batches", held_out))


def _error_tile(error: float, label: str, headroom: Headroom) -> Tile:
    value = "not finite" if not math.isfinite(error) else percent(error) if error < 10 else f"{number(error)}x"
    return Tile(value, label, "good" if error <= headroom.tolerance else "bad")


def layer_profile(headroom: Headroom) -> Profile | None:
    bars = [
        Bar(
            layer.name,
            layer.max_abs,
            _tone(layer, headroom),
            phrases.join(op_label(layer.op), phrases.module_beside_name(layer), _remark(layer, headroom)),
            layer.kept,
        )
        for layer in headroom.layers
    ]
    return profile(bars, headroom.limit)


def layer_table(report: Report, layers: Sequence[Layer], noun: str) -> Table | None:
    headroom, order = report.headroom, gravest_first(report, layers)
    assert headroom is not None
    rows = [layers[at] for at in order]
    scale = LogScale.over([1e-2, headroom.limit, *(row.max_abs for row in rows if row.max_abs > 1 and not row.mask)])
    room = [headroom.limit / row.max_abs if row.max_abs else math.inf for row in rows]
    columns = [
        counts("#", [at + 1 for at in order]),
        words("Name", [row.name for row in rows], "name"),
        words("In", [phrases.module_beside_name(row) for row in rows], "name"),
        words("Op", [op_label(row.op) for row in rows]),
        magnitudes("Largest", [row.max_abs for row in rows], scale),
        column("Headroom", "count", room, _times, rank),
        column("Flushed", "count", [row.flushed for row in rows], percent, rank),
        words("Note", [_remark(row, headroom) for row in rows]),
    ]
    return table(noun, columns, [_tone(row, headroom) for row in rows])


def keep_table(names: Sequence[str]) -> Table | None:
    """An exporter names a node by its module's path and its op, so the nodes of one module share a row."""
    nodes = defaultdict(list)
    for name in names:
        scope, _, node = name.rpartition("/")
        nodes[scope or name].append(node if scope else "")
    columns = [
        words("Name", list(nodes), "name"),
        words("Nodes", [phrases.join(*each) for each in nodes.values()], "prose"),
    ]
    return table("name", columns, [""] * len(nodes))


def _times(room: float) -> str:
    return f"{number(room)}x" if 1 <= room < math.inf else "" if room > 1 else "none"


def _tone(layer: Layer, headroom: Headroom) -> str:
    if layer.mask:
        return "mask"
    if layer.wide and layer.max_abs * _MARGIN > headroom.limit:
        return "wide"
    return "fine" if layer.max_abs * _MARGIN <= headroom.limit else "near" if layer.max_abs <= headroom.limit else "inf"


def _remark(layer: Layer, headroom: Headroom) -> str:
    return phrases.join(_REMARKS[_tone(layer, headroom)], "kept" if layer.kept else None)
