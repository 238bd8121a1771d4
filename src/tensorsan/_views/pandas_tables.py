"""Views of pandas' DataFrames and Series, column by column. A missing number counts as NaN."""

from __future__ import annotations

import datetime
import numbers
import sys
from typing import Any

import numpy as np

from tensorsan._views.numpy_arrays import adapt_array
from tensorsan._views.piece import HasKernel, Part, Whole, pieces_of

Column = np.ndarray[Any, Any]

_NO_NUMBERS = (str, bytes, datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


def is_frame(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def is_series(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("pandas"), "Series", ()))


def columns_of(frame: Any) -> list[tuple[int, object, Column]]:
    """The position, the name and the values of each column that holds numbers."""
    found = [(index, name, numbers_in(series)) for index, (name, series) in enumerate(frame.items())]
    return [(index, name, column) for index, name, column in found if column is not None]


def adapt_frame(frame: Any, has_kernel: HasKernel) -> Whole:
    parts = [_part(column, (index,), f"[{name!r}]") for index, name, column in columns_of(frame)]
    if frame.size and not parts:
        raise TypeError("this DataFrame has no column of numbers")
    return Whole(tuple(parts), frame.shape)


def adapt_series(series: Any, has_kernel: HasKernel) -> Any:
    column = numbers_in(series)
    if column is None:
        raise TypeError(f"a Series of {series.dtype} holds no numbers")
    if series.name is None:
        return adapt_array(column)
    (piece,) = pieces_of(adapt_array(column))
    return Whole((Part(piece, label=f"[{series.name!r}]"),), column.shape)


def numbers_in(series: Any) -> Column | None:
    """None for text, dates and their like. A column of arrays or lists gets a second axis."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return np.asarray(series) if dtype.kind in "fiubc" else None
    if dtype.kind in "fiub":
        plain = np.dtype(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", np.float64)))
        if not series.hasnans:
            return np.asarray(series.to_numpy(plain))
        return np.asarray(series.to_numpy(plain if plain.kind == "f" else np.float64, na_value=np.nan))
    if dtype.name == "category":
        return np.asarray(series, np.float64) if dtype.categories.dtype.kind in "fiub" else None
    if dtype.kind in "SUmM" or dtype.type is str or dtype.name.startswith(("period", "interval")):
        return None
    return _among_objects(np.asarray(series, object), np.asarray(series.isna()), series.name)


def _among_objects(items: Column, is_missing: Column, name: object) -> Column | None:
    kinds = set(map(type, items[~is_missing]))
    if kinds and all(issubclass(kind, _NO_NUMBERS) for kind in kinds):
        return None
    try:
        if all(issubclass(kind, (numbers.Number, np.bool_, *_NO_NUMBERS)) for kind in kinds):
            is_text = np.array([isinstance(item, _NO_NUMBERS) for item in items], bool)
            is_complex = any(issubclass(kind, complex | np.complexfloating) for kind in kinds)
            values = np.where(is_missing | is_text, np.nan, items).astype(complex if is_complex else float)
            return np.ma.array(values, mask=is_text)
        if not any(issubclass(kind, np.ndarray | list | tuple) for kind in kinds):
            raise TypeError
        rows = [np.ravel(np.nan if missing else item) for item, missing in zip(items, is_missing, strict=True)]
        if all(row.dtype.kind in "SU" or not row.size for row in rows):
            return None
        table = np.ma.array(np.zeros((len(rows), max(map(len, rows)))), mask=True)
        for index, row in enumerate(rows):
            table[index, : len(row)] = row.astype(float, casting="same_kind")
    except (TypeError, ValueError, OverflowError):
        held = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"the column {name!r} holds {held}, which cannot be read as numbers; drop it") from None
    return table


def _part(column: Column, after: tuple[int, ...], label: str) -> Part:
    (piece,) = pieces_of(adapt_array(column))
    return Part(piece, lambda index: (index[0], *after), label)
