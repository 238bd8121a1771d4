"""Wraps the functions with which pandas reads a file, or turns a table into an array."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from tensorsan._frontends.numpy.call_sites import WRAPPERS_FILE
from tensorsan._patching import wrap

if TYPE_CHECKING:
    from tensorsan._patching import Undo

After = Callable[[FrameType, Any, Any], None]
"""Takes the caller's frame, the first argument and the result."""

_READERS = "read_parquet", "read_feather", "read_json", "read_orc", "read_hdf", "read_sql", "read_sql_query"


def watch_pandas(pandas: Any, after_read: After, after_conversion: After) -> list[Undo]:
    # pandas addresses a warning to the first frame outside its own folder.
    file = os.path.join(os.path.dirname(pandas.__file__), WRAPPERS_FILE)
    # Text and Excel files all go through this method, also by a name that was imported earlier.
    targets = [
        (pandas.io.parsers.TextFileReader, "read", after_read),
        *((pandas, name, after_read) for name in _READERS),
    ]
    for kind in (pandas.DataFrame, pandas.Series):
        targets += [(kind, name, after_conversion) for name in ("values", "to_numpy", "__array__")]
    return [
        wrap(owner, name, functools.partial(_wrapper, after=after, file=file))
        for owner, name, after in targets
        if hasattr(owner, name)
    ]


def _wrapper(original: Callable[..., Any], after: After, file: str) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        if caller := sys._getframe().f_back:
            after(caller, args[0] if args else None, result)
        return result

    wrapper.__code__ = wrapper.__code__.replace(co_filename=file)  # type: ignore[attr-defined]
    # Pickle finds a function by its module and name.
    wrapper.__module__ = "pandas" if original.__name__ in _READERS else wrapper.__module__
    return wrapper
