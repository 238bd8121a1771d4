"""Why a step cannot be run again. A replay that took another way would name a wrong origin."""

from __future__ import annotations

import functools
import inspect
import io
import queue
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from tensorsan._frontends.torch.leaves import leaves
from tensorsan._guard.torch import private
from tensorsan._guard.torch.references import reachable
from tensorsan._views.pytrees import Leaves, attributes

_MOST_LAYERS = 256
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
        if isinstance(leaf, Tensor) or (path != "self" and attributes(leaf))
    ]


def _marks_of_layers(holder: object) -> tuple[object, ...]:
    """A cache of keys and values keeps its tensors in a list of layers. A replay would add its tokens again."""
    if isinstance(holder, Module):
        return ()
    lists = (field[:_MOST_LAYERS] for field in attributes(holder).values() if isinstance(field, list))
    parts = (part for layers in lists for layer in layers for part in attributes(layer).values())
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
