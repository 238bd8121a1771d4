"""The leaves of an op's arguments, of a batch, and of a result."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from itertools import chain, compress
from types import FunctionType, ModuleType, NoneType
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
_FLOATS = {float, np.float16, np.float32, np.float64}
_CONTAINERS = {list, tuple, dict}
_PLAIN = _FLOATS | _CONTAINERS | {int, bool, str, bytes, NoneType, np.int32, np.int64, np.bool_}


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
    """Each array in a result, and each number or list of floats that may not be finite, with its path.

    A plain object may have a whole trainer behind it. Past `objects_deep` of them, only its own arrays are taken.
    """
    seen: dict[int, object] = {}
    unread = [("", result, objects_deep)]
    while unread:
        path, item, depth = unread.pop()
        if id(item) in seen or isinstance(item, _CLOSED):
            continue
        seen[id(item)] = item
        if type(item) in _CONTAINERS and _is_finite_data(item):
            continue
        if isinstance(item, _ARRAYS + _NUMBERS) or _is_list_of_floats(item):
            yield path, item
            continue
        # An optimizer keeps its state by weight, and a path that spelt one out would wait for the GPU.
        by_tensor = isinstance(item, dict) and any(isinstance(key, Tensor) for key in item)
        if (parts := steps_into(item.values() if by_tensor else item)) is None:  # type: ignore[attr-defined]
            parts, depth = _fields(item, object if depth > 0 else _ARRAYS), depth - 1
        unread += [(path + step, part, depth) for step, part in reversed(parts)]


def _is_finite_data(container: object) -> bool:
    """Whether it holds only text and finite numbers, as from `tolist`. That may be long, so it goes level by level."""
    level: list[Any] = [container]
    for _ in range(_DEEPEST):
        kinds = list(map(type, level))
        if not (
            _PLAIN.issuperset(kinds) and all(map(math.isfinite, compress(level, map(_FLOATS.__contains__, kinds))))
        ):
            return False
        inner = list(compress(level, map(_CONTAINERS.__contains__, kinds)))
        if not inner:
            return True
        distinct = dict(zip(map(id, inner), inner, strict=True)).values()
        level = list(chain.from_iterable(each.values() if type(each) is dict else each for each in distinct))
    return False


def _is_list_of_floats(item: object) -> bool:
    """Also one with equal rows: it is one array, or a mask would be news in each row where it first shows."""
    level: list[Any] = [item]
    for _ in range(_DEEPEST):
        if set(map(type, level)) != {list} or len(set(map(len, level))) > 1:
            break
        level = list(chain.from_iterable(level))
    return set(map(type, level)) == {float}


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
