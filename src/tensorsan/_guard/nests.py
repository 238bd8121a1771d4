"""The leaves of a batch or a result, each with its path."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

_MOST_LEAVES = 10_000
_DEEPEST = 8


def leaves(item: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Containers and plain objects are opened. Modules, and lists too long to be anything but data, are not."""
    parts = None if isinstance(item, Tensor) or depth > _DEEPEST else _parts(item)
    if parts is None:
        yield path, item
    else:
        for step, part in parts:
            yield from leaves(part, path + step, depth + 1)


def _parts(item: Any) -> list[tuple[str, Any]] | None:
    if isinstance(item, Mapping):
        return [(f"[{key!r}]", part) for key, part in item.items()] if len(item) < _MOST_LEAVES else None
    if isinstance(item, tuple | list):
        return [(f"[{place}]", part) for place, part in enumerate(item)] if len(item) < _MOST_LEAVES else None
    if isinstance(item, type | Module | Iterator) or callable(item):
        return None
    if dataclasses.is_dataclass(item):
        return [(f".{field.name}", getattr(item, field.name, None)) for field in dataclasses.fields(item)]
    # An object that holds tensors itself is a batch; any other may be a trainer, with all the world behind it.
    fields = getattr(item, "__dict__", {})
    tensors = [(f".{name}", part) for name, part in fields.items() if isinstance(part, Tensor)]
    return tensors or None
