"""Where a tensor's non-finite values lie, as a coarse grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsan._report import Damage

_MOST_ROWS, _MOST_COLUMNS = 32, 64
_VALUES_AT_ONCE = 1 << 22


def damage_of(array: Any, is_finite: Callable[[Any], Any] = np.isfinite) -> Damage | None:
    """The grid of any array that can be reshaped and sliced; None if it has under two values.

    `is_finite` takes a block of the array, and gives booleans that NumPy can read.
    """
    shape = tuple(map(int, array.shape))
    size = math.prod(shape)
    if size < 2:
        return None
    height, width = size // shape[-1], shape[-1]
    matrix = array.reshape(height, width)
    rows, columns = _edges(height, _MOST_ROWS), _edges(width, _MOST_COLUMNS)
    bad = np.zeros((len(rows) - 1, len(columns) - 1), np.int64)
    rows_at_once = max(1, _VALUES_AT_ONCE // width)
    for start in range(0, height, rows_at_once):
        block = ~np.asarray(is_finite(matrix[start : start + rows_at_once]))
        # Adding up whole rows first is many times quicker.
        for band, (top, bottom) in enumerate(itertools.pairwise((rows - start).clip(0).tolist())):
            if len(lines := block[top:bottom].view(np.uint8)):
                sums = np.add.reduce(lines, axis=0, dtype=np.min_scalar_type(len(lines)))
                bad[band] += np.add.reduceat(sums, columns[:-1], dtype=np.int64)
    shares = bad / np.outer(np.diff(rows), np.diff(columns))
    return Damage(shape, tuple(map(tuple, shares.tolist())))


def _edges(length: int, most: int) -> Any:
    cells = min(length, most)
    return np.arange(cells + 1) * length // cells
