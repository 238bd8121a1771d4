"""The values of a running graph, and what watches them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import helper

from tensorsan import formats
from tensorsan._frontends.onnx.plan import Step


class Tensor:
    __slots__ = ("__weakref__", "array", "learned", "note")

    note: Any
    """What the watcher knows of it."""

    def __init__(self, array: Any) -> None:
        self.array = array
        """For the classical models' ops it may also be a dict."""
        self.learned = False
        """Whether it is a weight, or was computed from one."""

    @property
    def format(self) -> formats.Format | None:
        """None unless it holds floating-point numbers."""
        return _float_format(self.array.dtype) if isinstance(self.array, np.ndarray) else None

    @property
    def code(self) -> int | None:
        """ONNX's number for its type."""
        return helper.np_dtype_to_tensor_dtype(self.array.dtype) if isinstance(self.array, np.ndarray) else None


Item: TypeAlias = "Tensor | list[Tensor] | None"
"""A tensor, a sequence, or an optional that is empty."""


class Rerun:
    """Runs an op again with other arrays for some of its float operands, and returns the arrays of its outputs.

    It returns None if it cannot, as this one always does.
    """

    def run(self, substitutes: Mapping[Tensor, Any]) -> list[Any] | None:
        return None

    def wider(self, substitutes: Mapping[Tensor, Any]) -> list[Any] | None:
        """With more range than the op's own format has. An output that cannot be had so is None."""
        return None


class Watcher:
    """Is shown each tensor as it comes to be. This one looks at none."""

    def fed(self, name: str, tensor: Tensor) -> None:
        """An input of the model."""

    def loaded(self, name: str, tensor: Tensor, user: Step | None, *, literal: bool) -> None:
        """A constant, just before its first use."""

    def ran(self, step: Step, op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], rerun: Rerun) -> None:
        """`op` is the step's own, but for the slicing and stacking that a loop does."""

    def named(self, name: str, tensor: Tensor) -> None:
        """A node's output, which is no sequence, has got its name."""

    def decides(self, step: Step, condition: Tensor) -> None:
        """A branch or a loop is about to follow this condition, or a loop this number of turns."""


def wrap(value: Any) -> Item:
    if value is None:
        return None
    return list(map(Tensor, value)) if isinstance(value, list) else Tensor(value)


def unwrap(item: Item) -> Any:
    if item is None:
        return None
    return [tensor.array for tensor in item] if isinstance(item, list) else item.array


def tensors_in(items: Iterable[Item]) -> list[Tensor]:
    return [tensor for item in items if item is not None for tensor in (item if isinstance(item, list) else (item,))]


@functools.cache
def _float_format(dtype: np.dtype[Any]) -> formats.Format | None:
    format = None if dtype.kind in "OSU" else formats.get(dtype.name, "numpy")
    return format if format and format.is_float else None
