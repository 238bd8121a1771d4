"""The tensors of a running graph."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto

from tensorsan import formats
from tensorsan._frontends.host_results.values import Shadowed, WideResults
from tensorsan._trace.values import Value


class GraphTensor:
    __slots__ = ("array", "known", "learned", "value")

    value: Value
    """Stands for it in the records."""
    known: Shadowed
    """The same in a comparison."""

    def __init__(self, array: Any) -> None:
        self.array = array
        """For the classical models' ops it may also be a dict."""
        self.learned = False
        """Whether it is a weight, or was computed from one."""

    @property
    def format(self) -> formats.Format | None:
        """None unless it holds floating-point numbers."""
        return _float_format(self.array.dtype) if isinstance(self.array, np.ndarray) else None


Item: TypeAlias = "GraphTensor | list[GraphTensor] | None"
"""A tensor, a sequence, or an optional that is empty."""


class Rerunner:
    """Runs an op again with other arrays for some of its float operands, and returns the arrays of its outputs.

    It returns None if it cannot, as this one always does.
    """

    def run(self, substitutes: Mapping[GraphTensor, Any]) -> list[Any] | None:
        return None

    def wider(self, substitutes: Mapping[GraphTensor, Any]) -> list[Any] | None:
        """With more range than the op's own format has. An output that cannot be had so is None."""
        return None

    def in_format(self, substitutes: Mapping[GraphTensor, Any], wide: np.dtype[Any]) -> WideResults | None:
        """For a shadow: on substitutes for all operands, whose floats are in this format."""
        return None

    def of_node(self, node: NodeProto, arrays: Sequence[Any], wide: np.dtype[Any]) -> WideResults | None:
        """Another node's result, from floats."""
        return None


def wrap(value: Any) -> Item:
    if value is None:
        return None
    return list(map(GraphTensor, value)) if isinstance(value, list) else GraphTensor(value)


def unwrap(item: Item) -> Any:
    if item is None:
        return None
    return [tensor.array for tensor in item] if isinstance(item, list) else item.array


def tensors_in(items: Iterable[Item]) -> list[GraphTensor]:
    return [tensor for item in items if item is not None for tensor in (item if isinstance(item, list) else (item,))]


@functools.cache
def _float_format(dtype: np.dtype[Any]) -> formats.Format | None:
    format = None if dtype.kind in "OSU" else formats.get(dtype.name, "numpy")
    return format if format and format.is_float else None
