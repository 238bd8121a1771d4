"""Puts the shape of an array's damage in words: whole columns, whole rows, or scattered cells."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorsan._trace.input_records import Spread
from tensorsan._trace.inspector import Array

_MOST_LISTED = 4


def spread_of(bad: Array, names: Sequence[object] | None = None) -> Spread | None:
    """`bad` is a mask, and `names` are those of its last axis. None for a single value."""
    total = int(np.count_nonzero(bad))
    if bad.size < 2 or not total:
        return None
    matrix = bad.reshape(-1, bad.shape[-1])
    height, width = matrix.shape
    per_column = np.count_nonzero(matrix, axis=0)
    if total == bad.size:
        if width == 1 and names:
            return Spread("columns", f"all of {_listed('column', per_column, names)}")
        return Spread("all" if height > 1 else "vector", "every value")
    if height == 1:
        return Spread("vector", _listed("column" if names else "element", per_column, names))
    if bad.ndim > 2 and bad.shape[0] > 1:
        channels = np.asarray(bad.all(axis=(0, *range(2, bad.ndim))))
        if int(channels.sum()) * (bad.size // bad.shape[1]) == total:
            return Spread("channels", f"all of {_listed('index', channels)} on axis 1")
    if (whole := per_column == height).any():
        rest = total - int(whole.sum()) * height
        more = f", and {rest:,} more value{'s' * (rest > 1)}" if rest else ""
        return Spread("columns", f"all of {_listed('column', whole, names)}{more}")
    samples = np.asarray(bad.reshape(len(bad), -1).all(axis=1))
    if width > 1 and int(samples.sum()) * (bad.size // len(bad)) == total:
        if bad.ndim > 2:
            return Spread("slices", f"all of {_listed('index', samples)} on axis 0")
        return Spread("rows", f"all of {_listed('row', samples)}")
    rows = int(np.count_nonzero(matrix.any(axis=1)))
    columns = f", in {_listed('column', per_column, names)}" if names or (bad.ndim == 2 and width > 1) else ""
    return Spread("cells", f"{'scattered cells' if total > 1 else 'one cell'} in {rows:,} of {height:,} rows{columns}")


def _listed(noun: str, chosen: Array, names: Sequence[object] | None = None) -> str:
    """Such as "columns 2 ('age') and 5 ('dose')"."""
    indices = np.flatnonzero(chosen)
    shown = [
        f"{index} ({names[index]!r})" if names and names[index] != index else str(index)
        for index in indices[:_MOST_LISTED].tolist()
    ]
    if len(indices) > _MOST_LISTED:
        shown.append(f"{len(indices) - _MOST_LISTED:,} more")
    if len(shown) == 1:
        return f"{noun} {shown[0]}"
    return f"{'indices' if noun == 'index' else noun + 's'} {', '.join(shown[:-1])} and {shown[-1]}"
