"""The functions by which NumPy, pandas and Python call the frontend. A compiler of frames must pass over them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_functions: weakref.WeakKeyDictionary[Callable[..., Any], bool] = weakref.WeakKeyDictionary()
_markers: set[Callable[..., object]] = set()


def entry_point(function: F, *, callees_too: bool = True) -> F:
    _functions[function] = callees_too
    for mark in _markers:
        mark(function, callees_too=callees_too)
    return function


def mark_entry_points(mark: Callable[..., object]) -> None:
    """Call `mark(function, callees_too=...)` for each, and for those that are made later."""
    if mark not in _markers:
        _markers.add(mark)
        for function, callees_too in list(_functions.items()):
            mark(function, callees_too=callees_too)
