"""Why a step cannot be run again. A replay that took another way would name a wrong origin."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import queue
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from tensorsan._guard import private
from tensorsan._guard.nests import leaves
from tensorsan._origin.frames import is_users
from tensorsan._pytorch.places import TORCH_CODE

Leaves = list[tuple[str, Any]]

_OPAQUE = ModuleType, type, Tensor, str, int, float
_DEEPEST = 6
_MOST_ITEMS, _MOST_LAYERS = 64, 256
OTHER_DATA = "it gave the model other data when it was run again, so it draws on something that the guard cannot rewind"
OTHER_DAMAGE = "other tensors went bad when it was run again, so it draws on something that the guard cannot rewind"


def batch_of(function: Callable[..., Any], args: Any, kwargs: Any) -> Leaves:
    names = _argument_names(getattr(inspect.unwrap(function), "__code__", None), isinstance(function, MethodType))
    named = [(names[place] if place < len(names) else f"args[{place}]", each) for place, each in enumerate(args)]
    batch: Leaves = []
    for name, item in (*named, *kwargs.items()):
        # What a method keeps on its object is no part of the batch.
        batch += [(name, item)] if name == "self" else leaves(item, name)
    return batch


def marks_of(batch: Leaves) -> list[tuple[str, object]]:
    """Enough to tell, later, that a tensor was written to or replaced."""
    return [
        (path, (id(leaf), private.version(leaf)) if isinstance(leaf, Tensor) else _marks_of_layers(leaf))
        for path, leaf in batch
        if isinstance(leaf, Tensor) or (path != "self" and hasattr(leaf, "__dict__"))
    ]


def _marks_of_layers(holder: object) -> tuple[object, ...]:
    """A cache of keys and values keeps its tensors in a list of layers. A replay would add its tokens again."""
    if isinstance(holder, Module):
        return ()
    lists = (field[:_MOST_LAYERS] for field in vars(holder).values() if isinstance(field, list))
    parts = (part for layers in lists for layer in layers for part in getattr(layer, "__dict__", {}).values())
    return tuple((part.numel(), private.version(part)) for part in parts if isinstance(part, Tensor))


def changed(before: Sequence[tuple[str, object]], after: Sequence[tuple[str, object]]) -> str | None:
    gone = [path for path, _ in set(before) - set(after)]
    return changes(min(gone)) if gone else None


def changes(path: str) -> str:
    return f"it changes {path} in place, so the batch that it was given is gone"


def consumed(function: Callable[..., Any], batch: Leaves) -> str | None:
    for name, item in (*batch, *reachable(function, batch)):
        # A file is an iterator too, but a step that names one writes its log there.
        if isinstance(item, Iterator | queue.Queue) and not isinstance(item, io.IOBase):
            return f"it consumes the iterator {name}, and would get other items from it"
    return None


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


def copies_of(batch: Leaves) -> Leaves:
    return [(path, _copy(leaf)) for path, leaf in batch if isinstance(leaf, np.ndarray) or _is_dense(leaf)]


def same(one: Any, other: Any) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if isinstance(one, np.ndarray):
        return bool(one.tobytes() == other.tobytes())
    if not (_is_dense(one) and _is_dense(other)):
        return True
    if one.is_floating_point() or one.is_complex():
        # Data that the step has prepared itself may differ in its last bits, when it was compiled the first time.
        wide = torch.complex128 if one.is_complex() else torch.promote_types(torch.float32, _widened(one.dtype))
        return torch.allclose(one.to(wide), other.to(wide), rtol=8 * torch.finfo(one.dtype).eps, atol=0, equal_nan=True)
    return torch.equal(one, other)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.itemsize > 1 else torch.float32


def _is_dense(leaf: object) -> bool:
    return type(leaf) is Tensor and leaf.layout is torch.strided and not (leaf.is_nested or leaf.is_meta)


def _copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf.detach().clone()


@functools.lru_cache(maxsize=256)
def _argument_names(code: CodeType | None, bound: bool) -> tuple[str, ...]:
    return code.co_varnames[bound : code.co_argcount] if code else ()


def _named_by(item: FunctionType | MethodType, like: Callable[..., Any]) -> tuple[Leaves, frozenset[str]]:
    if (function := own_function(item, like)) is None:
        return [], frozenset()
    code = function.__code__
    names = _names_in(code)
    found: Leaves = [("self", item.__self__)] if isinstance(item, MethodType) else []
    found += [(name, function.__globals__[name]) for name in sorted(names) if name in function.__globals__]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not yet assigned
            found.append((name, cell.cell_contents))
    return found, names


def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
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
