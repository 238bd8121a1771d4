"""What the page shows of a scan."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from pathlib import PurePath

from tensorsan._render.html.opening import Tile
from tensorsan._render.html.plots import Bar, Profile, profile, tone_of
from tensorsan._render.html.scale import number, percent, rank
from tensorsan._render.html.table import Column, Table, column, counts, magnitudes, table, words
from tensorsan._render.scan import runs
from tensorsan._report import Magnitudes, Report, StoredTensor
from tensorsan._report.scan import Scan


def scan_tiles(report: Report) -> Iterator[Tile]:
    if report.scan is None or not report.tensors:
        return
    tensors = report.tensors
    size = sum(tensor.size for tensor in tensors)
    bad = sum(tensor.nan + tensor.posinf + tensor.neginf for tensor in tensors)
    yield Tile(f"{bad:,}", "NaN or Inf", "bad" if bad and report.findings else "")
    yield Tile(f"{size:,}", "values checked")
    yield Tile(percent(sum(tensor.zero for tensor in tensors) / (size or 1)), "are zero")
    data = list(filter(_is_data, tensors)) or tensors
    yield Tile(number(max(tensor.max_abs for tensor in data)), "largest finite magnitude")


def over_checkpoints(report: Report) -> Magnitudes | None:
    """The stored tensors by name and step, if the scan was of one folder of checkpoints."""
    if len(folders := runs(report.scan)) != 1:
        return None
    steps = {str(PurePath(each.path)): each.step for each in folders[0][0] if each.step is not None}
    order = sorted(set(steps.values()))
    if len(order) < 2:
        return None
    step_of_file = {
        file: next((steps[path] for path in map(str, (PurePath(file), *PurePath(file).parents)) if path in steps), None)
        for file in {tensor.file for tensor in report.tensors}
    }
    rows: dict[str, dict[int, float]] = defaultdict(dict)
    for tensor in report.tensors:
        if (step := step_of_file[tensor.file]) is not None and _is_data(tensor):
            row = rows[tensor.name]
            row[step] = max(_height(tensor), row.get(step, 0.0), key=rank)
    values = tuple(tuple(map(row.get, order)) for row in rows.values())
    return Magnitudes("stored value", tuple(rows), tuple(order), values)


def tensor_profile(tensors: Sequence[StoredTensor]) -> Profile | None:
    if len(tensors) < 2:
        return None
    return profile([Bar(tensor.name, _height(tensor), _tone(tensor)) for tensor in tensors])


def tensor_table(tensors: Sequence[StoredTensor]) -> Table | None:
    """The damaged ones first, and otherwise as they are stored."""
    rows = sorted(tensors, key=lambda tensor: tensor.finite)
    files = _short_names({row.file for row in rows})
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
        _nonzero("At max", [row.at_max for row in rows]),
        magnitudes("Largest", [row.max_abs for row in rows]),
    ]
    return table("tensor", columns, ["" if row.finite else _tone(row) for row in rows])


def passed_over_table(scan: Scan | None) -> Table | None:
    paths = scan.passed_over if scan else ()
    return table("file", [words("File", paths, "name")], [""] * len(paths))


def _is_data(tensor: StoredTensor) -> bool:
    """Counters, token ids and a generator's state would set the scale."""
    return tensor.size > 1 and "float" in tensor.dtype


def _short_names(paths: Collection[str]) -> dict[str, str]:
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
