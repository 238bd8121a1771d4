"""Finds the leaves of a batch, and the arrays in a result."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping, Set
from itertools import chain, compress
from types import FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np
from torch import Tensor

from tensorsan._views.pytrees import Children, Leaves, TreeWalker, attributes, children

_MOST_LEAVES = 10_000
_DEEPEST = 8
_ARRAYS = Tensor, np.ndarray
_NUMBERS = float, complex, np.inexact
_CLOSED = str, int, type, ModuleType, FunctionType
_FLOATS = {float, np.float16, np.float32, np.float64}
_CONTAINERS = {list, tuple, dict}
_SIZED = Mapping, tuple, list, deque, Set
_SCALARS = _FLOATS | {int, bool, str, bytes, NoneType, np.int32, np.int64, np.bool_}
_PLAIN = _SCALARS | _CONTAINERS


def leaves(batch: Any, path: str) -> Leaves:
    """Return what a batch holds, with paths. This runs at each step, so modules and very long lists stay closed."""
    return [(path, batch)] if isinstance(batch, Tensor) else _Batch().visit(batch, path)


def results_in(result: object, objects_deep: float = math.inf) -> Leaves:
    """Return each array in a result, and each number or list of floats that may not be finite, with its path.

    A plain object may have a whole trainer behind it. Past `objects_deep` of them, only its own arrays are taken.
    """
    return [("", result)] if isinstance(result, Tensor) else _Result(objects_deep).visit(result)


class _Batch(TreeWalker):
    max_depth = _DEEPEST + 1

    def expand(self, item: Any, path: str) -> Children:
        closed = isinstance(item, Tensor) or type(item) in _SCALARS or callable(item) or isinstance(item, Iterator)
        if not (closed or (isinstance(item, _SIZED) and len(item) >= _MOST_LEAVES)):
            if (found := children(item)) is not None:
                return found
            # An object that holds tensors itself is a batch; any other may be a trainer.
            if tensors := _attributes(item, Tensor):
                return tensors
        self.leaves.append((path, item))
        return None


class _Result(TreeWalker):
    def __init__(self, objects_deep: float) -> None:
        super().__init__()
        self._objects_deep = objects_deep

    def expand(self, item: Any, path: str) -> Children:
        if isinstance(item, _CLOSED) or not self.is_new(item) or (type(item) in _CONTAINERS and _is_finite_data(item)):
            return None
        if isinstance(item, _ARRAYS + _NUMBERS) or _is_list_of_floats(item):
            self.leaves.append((path, item))
            return None
        # An optimizer keeps its state by weight, and a path that spelt one out would wait for the GPU.
        by_tensor = isinstance(item, dict) and any(isinstance(key, Tensor) for key in item)
        if (found := children(item.values() if by_tensor else item)) is not None:
            return found
        return _attributes(item, object if self.object_depth < self._objects_deep else _ARRAYS)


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


def _attributes(item: object, kind: Any) -> dict[str, Any]:
    return {name: part for name, part in attributes(item).items() if isinstance(part, kind)}
