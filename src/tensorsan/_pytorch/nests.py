"""The leaves of an op's arguments, of a batch, and of a result."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from tensorsan._views.containers import steps_into

Leaves = list[tuple[str, Any]]
"""Paths, and what is at each."""

_MOST_LEAVES = 10_000
_DEEPEST = 8
_ARRAYS = Tensor, np.ndarray
_NUMBERS = float, complex, np.inexact
_CLOSED = str, int, type, ModuleType, FunctionType


def flatten(items: Any) -> list[Any]:
    """The leaves of nested tuples, lists and mappings, which is all that an op takes or returns."""
    if isinstance(items, Mapping):
        items = list(items.values())
    return [leaf for item in items for leaf in flatten(item)] if isinstance(items, list | tuple) else [items]


def mapped(change: Callable[[Any], Any], items: Any) -> Any:
    """The same nest with each leaf changed, in plain tuples, lists and dicts."""
    if isinstance(items, Mapping):
        return {key: mapped(change, item) for key, item in items.items()}
    if isinstance(items, list | tuple):
        return (list if isinstance(items, list) else tuple)(mapped(change, item) for item in items)
    return change(items)


def leaves(item: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """What a batch holds, with paths. This runs at each step, so modules and very long lists stay closed."""
    parts = None if isinstance(item, Tensor) or depth > _DEEPEST else _parts_of_batch(item)
    if parts is None:
        yield path, item
    else:
        for step, part in parts:
            yield from leaves(part, path + step, depth + 1)


def results_in(result: object, objects_deep: float = math.inf) -> Iterator[tuple[str, Any]]:
    """Each array, number and list of floats in a result, with its path. Containers are opened however large they are.

    A plain object may have a whole trainer behind it. Past `objects_deep` of them, only its own arrays are taken.
    """
    seen: dict[int, object] = {}
    unread = [("", result, objects_deep)]
    while unread:
        path, item, depth = unread.pop()
        if id(item) in seen or isinstance(item, _CLOSED):
            continue
        seen[id(item)] = item
        # A list from `tolist` may be long, and holds one type.
        row = set(map(type, item)) if type(item) is list else None
        if isinstance(item, _ARRAYS + _NUMBERS) or row == {float}:
            yield path, item
        elif row != {int}:
            if (parts := steps_into(item)) is None:
                parts, depth = _fields(item, object if depth > 0 else _ARRAYS), depth - 1
            unread += [(path + step, part, depth) for step, part in reversed(parts)]


def _parts_of_batch(item: Any) -> Leaves | None:
    if callable(item) or isinstance(item, Iterator):
        return None
    if isinstance(item, Mapping | tuple | list | deque | Set) and len(item) >= _MOST_LEAVES:
        return None
    # An object that holds tensors itself is a batch; any other may be a trainer.
    steps = steps_into(item)
    return (_fields(item, Tensor) or None) if steps is None else steps


def _fields(item: object, kind: Any) -> Leaves:
    return [(f".{name}", part) for name, part in getattr(item, "__dict__", {}).items() if isinstance(part, kind)]
