"""What the page shows of a scan."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

from tensorsan._render.html.opening import Tile
from tensorsan._render.html.plots import Bar, Profile, profile, tone_of
from tensorsan._render.html.scale import percent, rank
from tensorsan._render.html.table import Column, Table, column, counts, magnitudes, table, words
from tensorsan._report import Report, StoredTensor


def scan_tiles(report: Report) -> Iterator[Tile]:
    if report.scan is None:
        return
    bad = sum(not tensor.finite for tensor in report.tensors)
    yield Tile(f"{bad:,}", "with NaN or Inf", "bad" if report.findings else "")
    yield Tile(f"{len(report.tensors):,}", "tensors")
    yield Tile(f"{report.scan.files:,}", "files")
    yield Tile(f"{report.scan.bytes:,}", "bytes")


def tensor_profile(tensors: Sequence[StoredTensor]) -> Profile | None:
    if len(tensors) < 2:
        return None
    return profile([Bar(tensor.name, _height(tensor), _tone(tensor)) for tensor in tensors])


def tensor_table(tensors: Sequence[StoredTensor]) -> Table | None:
    """The damaged ones first, and otherwise as they are stored."""
    rows = sorted(tensors, key=lambda tensor: tensor.finite)
    files = short_names({row.file for row in rows})
    columns = [
        words("Tensor", [row.name for row in rows], "name"),
        words("File", [files[row.file] for row in rows], "name") if len(files) > 1 else None,
        words("Format", [row.dtype for row in rows]),
        column("Shape", "word", [(row.size, row.shape) for row in rows], lambda pair: str(list(pair[1]))),
        _nonzero("NaN", [row.nan for row in rows]),
        _nonzero("Inf", [row.posinf + row.neginf for row in rows]),
        column("First bad", "word", [row.first_bad or () for row in rows], lambda at: str(list(at)) if at else ""),
        column("Zeros", "count", [row.zero / (row.size or 1) for row in rows], percent, rank),
        _nonzero("Subnormal", [row.subnormal for row in rows]),
        _nonzero("At the limit", [row.at_max for row in rows]),
        magnitudes("Largest", [row.max_abs for row in rows]),
    ]
    return table("tensor", columns, ["" if row.finite else _tone(row) for row in rows])


def short_names(paths: Collection[str]) -> dict[str, str]:
    """Each path without the folders that all of them share."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {path: path.split("/", shared)[-1] for path in paths}


def _nonzero(title: str, values: list[int]) -> Column | None:
    return counts(title, values) if any(values) else None


def _height(tensor: StoredTensor) -> float:
    return tensor.max_abs if tensor.finite else math.nan if tensor.nan else math.inf


def _tone(tensor: StoredTensor) -> str:
    return tone_of(_height(tensor))
