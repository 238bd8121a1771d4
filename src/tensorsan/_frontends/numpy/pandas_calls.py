"""Wraps the functions with which pandas reads a file, leaves gaps in a table, or turns a table into an array."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from tensorsan._frontends.numpy.call_sites import WRAPPERS_FILE
from tensorsan._frontends.numpy.entry_points import entry_point
from tensorsan._patching import wrap

if TYPE_CHECKING:
    from tensorsan._patching import Undo

After = Callable[[FrameType, str, Sequence[Any], Any], None]
"""Takes the caller's frame, the function's name, its arguments and its result."""

_READERS = "read_parquet read_feather read_json read_orc read_hdf read_sql read_sql_query"
_CONVERSIONS = "values to_numpy __array__"
# These write NaN where they have no value, and raise no floating-point error.
_SHIFTS = "shift diff pct_change"
_WINDOWS = "mean sum std var min max median"


def watch_pandas(pandas: Any, after_read: After, after_gaps: After, after_conversion: After) -> list[Undo]:
    # pandas addresses a warning to the first frame outside its own folder.
    file = os.path.join(os.path.dirname(pandas.__file__), WRAPPERS_FILE)
    groups = pandas.core.groupby
    targets = [
        # Text and Excel files all go through this method, also by a name that was imported earlier.
        (pandas.io.parsers.TextFileReader, "read", after_read),
        (pandas, _READERS, after_read),
        (pandas, "merge to_numeric", after_gaps),
        (pandas.DataFrame, f"{_SHIFTS} reindex merge join pivot pivot_table unstack", after_gaps),
        (pandas.Series, f"{_SHIFTS} reindex map unstack", after_gaps),
        (groups.DataFrameGroupBy, f"{_SHIFTS} transform std var", after_gaps),
        (groups.SeriesGroupBy, f"{_SHIFTS} transform std var", after_gaps),
        (pandas.core.window.Rolling, _WINDOWS, after_gaps),
        (pandas.DataFrame, _CONVERSIONS, after_conversion),
        (pandas.Series, _CONVERSIONS, after_conversion),
    ]
    return [
        wrap(owner, name, functools.partial(_wrapper, owner=owner, name=name, after=after, file=file))
        for owner, names, after in targets
        for name in names.split()
        if hasattr(owner, name)
    ]


def _wrapper(original: Callable[..., Any], owner: Any, name: str, after: After, file: str) -> Callable[..., Any]:
    shown = f"rolling.{name}" if owner.__name__ == "Rolling" else name

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        if caller := sys._getframe().f_back:
            after(caller, shown, (*args, *kwargs.values()), result)
        return result

    wrapper.__code__ = wrapper.__code__.replace(co_filename=file)  # type: ignore[attr-defined]
    # Pickle finds a function by its module and name, and the original's may still lead to the original.
    is_method = isinstance(owner, type)
    wrapper.__module__ = owner.__module__ if is_method else owner.__name__
    wrapper.__qualname__ = f"{owner.__qualname__}.{name}" if is_method else name
    return entry_point(wrapper, callees_too=False)
