"""The numbers of an array, a DataFrame or a Series, and the names of its columns."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from tensorsan._trace.inspector import Array

_MOST_NAMES = 10_000


class Table(NamedTuple):
    numbers: Array
    names: tuple[object, ...] | None = None


def is_pandas(x: object) -> bool:
    pandas = sys.modules.get("pandas")
    return isinstance(x, (getattr(pandas, "DataFrame", ()), getattr(pandas, "Series", ())))


def floats_of(x: object) -> Array | None:
    """The plain array of real floats that this is, if it is one. No code of a subclass runs."""
    if isinstance(x, float | np.floating):
        return np.asarray(x)
    if isinstance(x, np.ndarray) and x.dtype.kind == "f":
        return np.ndarray.view(x, np.ndarray)
    return None


def bad_table(x: Any, converted: object = None) -> Table | None:
    """None unless it holds a NaN, an Inf or a missing number. `converted` is the array that pandas has made of it."""
    numbers = floats_of(x if converted is None else converted)
    if numbers is None and is_pandas(x):
        numbers = _numbers_of(x)
    if numbers is None or np.isfinite(numbers).all():
        return None
    if not is_pandas(x):
        return Table(numbers)
    if x.ndim == 2:
        return Table(numbers, tuple(x.columns.tolist()) if x.shape[1] <= _MOST_NAMES else None)
    # A row of a DataFrame has the names of the columns as its index.
    if not isinstance(x.name, str) and len(x) <= _MOST_NAMES and x.index.inferred_type == "string":
        return Table(numbers, tuple(x.index.tolist()))
    return Table(numbers[:, None], None if x.name is None else (x.name,))


def _numbers_of(x: Any) -> Array | None:
    """A column that holds no numbers is given as zeros, so that the others keep their places.

    It takes pandas' private arrays. The public ways call `catch_warnings`, after which a warning that was to be shown
    once is shown again.
    """
    columns = [_column(each) for each in ([x._values] if x.ndim == 1 else x._iter_column_arrays())]
    if all(each is None or each.dtype.kind != "f" or np.isfinite(each).all() for each in columns):
        return None
    if x.ndim == 1:
        return columns[0]
    return np.array([np.zeros(len(x), np.float32) if each is None else each for each in columns]).T


def _column(array: Any) -> Array | None:
    if array.dtype.kind not in "fiub":
        return None
    if isinstance(array, np.ndarray):
        return array
    if hasattr(array, "_mask"):
        return np.where(array._mask, np.nan, array._data)
    return np.asarray(array.to_numpy(np.float64, na_value=np.nan))
