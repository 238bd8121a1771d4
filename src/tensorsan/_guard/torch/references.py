"""The objects that a step's code refers to by name, found without running any of it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from tensorsan._frontends.torch.call_sites import TORCH_CODE
from tensorsan._trace.frames import is_users
from tensorsan._views.pytrees import Leaves

_OPAQUE = ModuleType, type, Tensor, str, int, float
_DEEPEST = 6
_MOST_ITEMS = 64


def reachable(function: Callable[..., Any], batch: Leaves) -> Iterator[tuple[str, Any]]:
    """What the code of a function, and of those that it calls, refers to by name. No property is evaluated."""
    seen: dict[tuple[int, frozenset[str]], object] = {}
    given = [(name, item) for name, item in batch[:_MOST_ITEMS] if not isinstance(item, Tensor)]
    unread: list[tuple[str, Any, frozenset[str], int]] = [("", function, frozenset(), 0)]
    while unread:
        path, item, names, depth = unread.pop(0)
        if (id(item), names) in seen or depth > _DEEPEST or isinstance(item, _OPAQUE):
            continue
        seen[id(item), names] = item
        yield path, item
        if isinstance(item, functools.partial):
            unread += [(path, part, names, depth) for part in (item.func, *item.args, *item.keywords.values())]
        elif isinstance(item, FunctionType | MethodType):
            own, names = _named_by(item, like=function)
            unread += [(name, part, names, depth + 1) for name, part in (*own, *(given if not depth else ()))]
        else:
            unread += [(path + step, part, names, depth + 1) for step, part in _parts_named(item, names)]


def own_function(item: FunctionType | MethodType, step: Callable[..., Any]) -> FunctionType | None:
    """A library's functions are not read: they name counters and caches that have nothing to do with data."""
    function = inspect.unwrap(item.__func__ if isinstance(item, MethodType) else item)
    is_own = isinstance(function, FunctionType) and (
        item is step or is_users(function.__code__.co_filename, TORCH_CODE)
    )
    return function if is_own else None


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is not yet assigned
        return None


def _named_by(item: FunctionType | MethodType, like: Callable[..., Any]) -> tuple[Leaves, frozenset[str]]:
    if (function := own_function(item, like)) is None:
        return [], frozenset()
    code = function.__code__
    names = names_in(code)
    found: Leaves = [("self", item.__self__)] if isinstance(item, MethodType) else []
    found += [(name, function.__globals__[name]) for name in sorted(names) if name in function.__globals__]
    found += zip(code.co_freevars, map(contents_of, function.__closure__ or ()), strict=True)
    return found, names


def names_in(code: CodeType) -> frozenset[str]:
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    keys = (constant for constant in code.co_consts if isinstance(constant, str))
    return frozenset(code.co_names).union(keys, *inner)


def _parts_named(item: Any, names: frozenset[str]) -> Leaves:
    if isinstance(item, dict):
        return [(f"[{key!r}]", item[key]) for key in sorted(names) if key in item]
    if isinstance(item, list | tuple):
        return [(f"[{place}]", part) for place, part in enumerate(item[:_MOST_ITEMS])]
    found = ((name, inspect.getattr_static(item, name, None)) for name in sorted(names))
    return [
        (f".{name}", MethodType(part, item) if isinstance(part, FunctionType) else part)
        for name, part in found
        if part is not None
    ]
