"""Walks nested containers and objects, and gives each leaf its path. It knows no framework."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, ValuesView
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

Leaves = list[tuple[str, Any]]
"""Paths, and what is at each."""

Children = Iterable[tuple[str, Any]] | dict[str, Any] | None
"""A container's items with their pieces of the path, a plain object's attributes by name, or None for a leaf."""


class TreeWalker:
    """Collects the leaves of plain containers, depth first. A subclass decides what to open and what to collect."""

    max_depth: float = math.inf

    def __init__(self) -> None:
        self.leaves: list[Any] = []
        self.ancestors: dict[int, int] = {}
        """The id of each open node, with the length of its path."""
        self.object_depth = 0
        """How many of the open nodes are plain objects."""
        self._seen: dict[int, object] = {}

    def expand(self, node: Any, path: str) -> Children:
        """Return the node's children, or collect it as a leaf and return None."""
        if (found := children(node)) is None:
            self.leaves.append((path, node))
        return found

    def stop_at(self, node: Any, path: str) -> None:
        """Collect a container that stays closed, because it is its own ancestor or lies below `max_depth`."""
        self.leaves.append((path, node))

    def is_new(self, node: object) -> bool:
        """Whether this is the first time of asking for the node. Use it to open a shared node under one path only."""
        if id(node) in self._seen:
            return False
        self._seen[id(node)] = node
        return True

    def visit(self, node: Any, path: str = "") -> list[Any]:
        """Walk a tree, and return the leaves so far. It does not recurse, so a long chain of objects is no error."""
        if (found := self.expand(node, path)) is None:
            return self.leaves
        ancestors, expand = self.ancestors, self.expand
        # The stack holds each open node, or a new object could take its id.
        stack: list[tuple[object, Iterator[tuple[str, Any]], int]] = []
        while True:
            if found is None:  # the innermost open node has no more children
                ancestors.popitem()
                self.object_depth = stack.pop()[2]
                if not stack:
                    return self.leaves
            elif id(node) in ancestors or len(stack) >= self.max_depth:
                self.stop_at(node, path)
            else:
                steps = _dotted(found) if isinstance(found, dict) else found
                stack.append((node, iter(steps), self.object_depth))
                ancestors[id(node)] = len(path)
                self.object_depth += isinstance(found, dict)
            # Only the latest path is kept, since it starts with that of each ancestor.
            parent, unread, _ = stack[-1]
            prefix = path = path[: ancestors[id(parent)]]
            found = None
            for step, node in unread:
                if (found := expand(node, path := prefix + step)) is not None:
                    break


def children(x: Any, *, in_dynamo: bool = False) -> Leaves | None:
    """Return what a plain container holds, each with its piece of the path, or None for anything else."""
    if isinstance(x, Mapping):
        return [(f"[{key!r}]", value) for key, value in x.items()]
    # Asking the class runs no `__getattr__` of the user's. Dynamo 2.11 cannot ask the class of None or of a dtype.
    asked = x if in_dynamo else type(x)
    if isinstance(x, tuple) and hasattr(asked, "_fields"):
        # Dynamo 2.8 finds the fields only on the class.
        return [(f".{name}", value) for name, value in zip(type(x)._fields, x, strict=True)]  # type: ignore[attr-defined]
    if isinstance(x, (list, tuple, deque, Set, ValuesView)):
        return [(f"[{index}]", value) for index, value in enumerate(x)]
    if hasattr(asked, "__dataclass_fields__") and not isinstance(x, type):
        names = [field.name for field in dataclasses.fields(x)]
        return [(f".{name}", getattr(x, name, None) if in_dynamo else _stored(x, name)) for name in names]
    if isinstance(x, SimpleNamespace):
        return _dotted(x.__dict__)
    return None


def attributes(x: object) -> dict[str, Any]:
    """Return what an object keeps in its `__dict__` and its slots, without a call of its `__getattr__`."""
    kind: type = type(x)
    found = dict(_stored(x, "__dict__") or ())
    for name in slots_of(kind):
        found[name] = _stored(x, name)
    return found


@functools.lru_cache(1024)
def slots_of(kind: type) -> tuple[str, ...]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return tuple(member.__name__ for member in members if isinstance(member, MemberDescriptorType))


def flatten(tree: Any) -> list[Any]:
    """Return the leaves of an op's arguments or results: nested tuples, lists and mappings. It builds no paths."""
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    return [leaf for item in tree for leaf in flatten(item)] if isinstance(tree, list | tuple) else [tree]


def tree_map(change: Callable[[Any], Any], tree: Any) -> Any:
    """Return nested tuples, lists and mappings as plain tuples, lists and dicts, with each leaf changed."""
    if isinstance(tree, Mapping):
        return {key: tree_map(change, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(tree_map(change, item) for item in tree)
    return change(tree)


def _dotted(named: dict[str, Any]) -> Leaves:
    return [(f".{name}", value) for name, value in named.items()]


def _stored(x: object, name: str) -> Any:
    kind: Any = type(x)
    if not _has_getattr(kind):
        return getattr(x, name, None)
    try:
        return kind.__getattribute__(x, name)
    except AttributeError:
        return None


@functools.lru_cache(1024)
def _has_getattr(kind: type) -> bool:
    return any("__getattr__" in vars(base) for base in kind.__mro__)
