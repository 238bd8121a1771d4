"""Finds the values in a PyTorch model's result of any type, in an order that is the same in every run."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from tensorsan._views.adapters import adapter_for
from tensorsan._views.containers import children_of_any, is_inert
from tensorsan._views.pytrees import Children, TreeWalker, attributes

_PLAIN = np.generic, int, float, complex, str, bytes


class ResultWalk(TreeWalker):
    """Collects tensors, and other values as NumPy arrays. One that is held twice comes twice, as after a cast."""

    def __init__(self, closed: Iterable[object] = ()) -> None:
        """The objects in `closed` are no part of the result, though it may refer to them."""
        super().__init__()
        self.opaque: dict[str, str] = {}
        """The types that may hold values out of reach, each with the first path to one."""
        self._closed = set(map(id, closed))

    def expand(self, node: Any, path: str) -> Children:
        if id(node) in self._closed:
            return None
        if isinstance(node, enum.Enum):
            self.leaves.append((path, np.array(node.name)))
        elif isinstance(node, Tensor):
            self.leaves.append((path, node))
        elif isinstance(node, np.ndarray) and node.dtype.kind == "O":
            return [(f"[{index}]", item) for index, item in enumerate(node.flat)]
        elif isinstance(node, _PLAIN) or adapter_for(node) is not None:
            self._copy_to_numpy(node, path)
        elif isinstance(node, FunctionType):
            return [(f".{name}", value) for name, value in _captured(node)]
        elif isinstance(node, MethodType):
            return [(".__self__", node.__self__)]
        elif is_inert(node) or isinstance(node, ModuleType | weakref.ref):
            return None
        elif (found := children_of_any(node)) is not None:
            return found
        elif _is_native(type(node)):
            self.opaque.setdefault(type(node).__name__, path)
        elif self.is_new(node):
            return attributes(node)
        return None

    def stop_at(self, node: Any, path: str) -> None:
        """A container that holds itself has been walked already."""

    def _copy_to_numpy(self, node: Any, path: str) -> None:
        """A copy, since the model may write to its own array in the next run."""
        try:
            array = np.array(node)
        except (TypeError, ValueError, RuntimeError):
            array = None
        if array is None or (array.dtype.kind == "O" and not isinstance(node, int)):
            self.opaque.setdefault(type(node).__name__, path)
        else:
            self.leaves.append((path, array))


def _captured(function: FunctionType) -> Iterable[tuple[str, Any]]:
    yield "__defaults__", function.__defaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue


def _is_native(kind: type) -> bool:
    """Whether compiled code made the object, which may then hold more than its attributes show."""
    written_in_python = 1 << 9  # Py_TPFLAGS_HEAPTYPE
    return any(
        not base.__flags__ & written_in_python or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        for base in kind.__mro__[:-1]
    )
