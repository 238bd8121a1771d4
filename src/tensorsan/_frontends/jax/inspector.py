"""Shows an analysis the arrays of one primitive, and runs that primitive again on others."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tensorsan._census import census
from tensorsan._frontends.jax.arrays import dtype_of, format_of, widened
from tensorsan._report import Damage
from tensorsan._trace.evidence import ArrayInspector
from tensorsan._trace.inspector import Array
from tensorsan._trace.ops import Rule

PrimitiveRerun = Callable[[Sequence[Any], bool], Sequence[Any] | None]
"""Runs an op on these operands, which are in float64 if the second argument says so."""


class PrimitiveInspector(ArrayInspector):
    def __init__(
        self,
        rule: Rule,
        operands: Sequence[Any],
        results: Sequence[Any],
        indices: Sequence[int | None],
        rerun: PrimitiveRerun | None,
        exponent: Sequence[float] = (),
    ) -> None:
        """`indices` has the operand that each of the record's inputs stands for, or None if it is no operand."""
        super().__init__(rule, [*operands, *exponent], results)
        self._arrays, self._indices, self._rerun = operands, indices, rerun

    def operand(self, position: int) -> Array | None:
        index = self._indices[position]
        return None if index is None else _to_numpy(self._arrays[index])

    def result(self, position: int) -> Array | None:
        return _to_numpy(self._results[position])

    def rerun(self, replaced: Mapping[int, Array], *, wide: bool = False) -> Sequence[Array | None] | None:
        # A second run must not write to a mutable array.
        if self._rerun is None or any(isinstance(array, jax.Ref) for array in self._arrays):
            return None
        others = {self._indices[position]: array for position, array in replaced.items()}
        # The setting holds for this thread alone, and is part of the key of each of JAX's caches.
        x64 = jax.enable_x64(True) if wide else contextlib.nullcontext()
        try:
            with x64, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                operands = [_like(array, others.get(index), wide) for index, array in enumerate(self._arrays)]
                results = self._rerun(operands, wide)
                return None if results is None else [_to_numpy(result) for result in results]
        except Exception:  # the primitive or the device does not take float64
            return None

    def evidence(self, position: int, index: tuple[int, ...]) -> str | None:
        if _is_hidden(self._results[position]):
            return "the replicas differ, and the one that JAX shows is not the worst"
        return super().evidence(position, index)

    def damage(self, position: int) -> Damage | None:
        return None if _is_hidden(self._results[position]) else super().damage(position)


def _like(operand: Any, values: Array | None, wide: bool) -> Any:
    """An operand for a second run: these values or else its own, on the devices where it lies."""
    dtype = dtype_of(operand)
    if not format_of(dtype):
        # Under x64, JAX would take a Python integer for an int64.
        return np.asarray(operand, dtype) if isinstance(operand, int) else operand
    if values is None and not wide:
        return operand
    array = np.asarray(np.asarray(operand, dtype) if values is None else values, widened(dtype) if wide else dtype)
    # One that is free to move, such as a constant, must stay so, or it could not meet a sharded operand.
    return jax.device_put(array, operand.sharding) if isinstance(operand, jax.Array) and operand.committed else array


def _to_numpy(array: Any) -> Array | None:
    dtype = dtype_of(array)
    if not format_of(dtype) or isinstance(array, jax.Ref) or not getattr(array, "is_fully_addressable", True):
        return None
    if _is_hidden(array):
        return None
    values = np.asarray(array, dtype)
    return values.astype(np.float32) if values.itemsize < 4 else values


def _is_hidden(array: Any) -> bool:
    """Whether the values that were counted lie in another replica than the one that is copied to the host."""
    return (
        isinstance(array, jax.Array) and array.sharding.num_devices > 1 and census(array) != census(np.asarray(array))
    )
