"""Finds the values in a call's result of any type, in an order that is the same in every run."""

from __future__ import annotations

import enum
import logging
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tensorsan._views.containers import is_inert, is_module
from tensorsan._views.pytrees import Children, Leaves, TreeWalker, attributes, children

# A plain object may have a whole trainer behind it.
_OBJECTS_DEEP = 8
_HEAP_TYPE = 1 << 9
"""Py_TPFLAGS_HEAPTYPE, which every class that is written in Python has."""


@dataclass
class Contents:
    """A value that is held twice comes twice, as it would after a cast."""

    arrays: Leaves = field(default_factory=list)
    """Arrays, and the numbers that are not inside a plain object."""
    details: Leaves = field(default_factory=list)
    """Texts, and the numbers of plain objects, which are mostly settings."""
    opaque: dict[str, str] = field(default_factory=dict)
    """The types that may hold values out of reach, each with the first path to one."""


def contents_of(result: object, is_closed: Callable[[object], bool] = is_module) -> Contents:
    """What `is_closed` accepts is no part of the result, though the result may refer to it."""
    walk = _ResultWalk(is_closed)
    walk.visit(result)
    return walk.contents


class _ResultWalk(TreeWalker):
    def __init__(self, is_closed: Callable[[object], bool]) -> None:
        super().__init__()
        self.contents, self._is_closed = Contents(), is_closed

    def expand(self, node: Any, path: str) -> Children:
        kind, contents = type(node), self.contents
        if isinstance(node, enum.Enum | str | bytes):
            contents.details.append((path, node.name if isinstance(node, enum.Enum) else node))
        elif isinstance(node, np.ndarray) and node.dtype.kind == "O":
            return [(f"[{index}]", item) for index, item in enumerate(node.flat)]
        elif hasattr(kind, "shape") and hasattr(kind, "dtype"):
            contents.arrays.append((path, node))
        elif isinstance(node, int | float | complex):
            (contents.details if self.object_depth else contents.arrays).append((path, node))
        elif isinstance(node, FunctionType):
            return dict(_captured(node)) if self.is_new(node) else None
        elif isinstance(node, MethodType):
            return [(".__self__", node.__self__)]
        elif is_inert(node) or isinstance(node, ModuleType | weakref.ref | logging.Logger) or self._is_closed(node):
            return None
        elif (found := children(node)) is not None:
            return found
        elif _is_native(kind) or self.object_depth >= _OBJECTS_DEEP:
            contents.opaque.setdefault(kind.__name__, path)
        elif self.is_new(node):
            return attributes(node)
        return None

    def stop_at(self, node: Any, path: str) -> None:
        """A container that holds itself has been walked already."""


def _captured(function: FunctionType) -> Iterator[tuple[str, Any]]:
    yield "__defaults__", function.__defaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue


def _is_native(kind: type) -> bool:
    """Whether compiled code made the object, which may then hold more than its attributes show."""
    return any(
        not base.__flags__ & _HEAP_TYPE or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        for base in kind.__mro__[:-1]
    )
