"""Where the record of each storage is kept."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tensorsan._frontends.torch.buffers import Buffer
from tensorsan._frontends.torch.tensor_values import TensorValue


class Records:
    """Keeps it on the storage itself."""

    def get(self, storage: Any) -> TensorValue | Buffer | None:
        return getattr(storage, "_tensorsan", None)

    def set(self, storage: Any, record: TensorValue | Buffer) -> None:
        """A Buffer is also set again before each change to it."""
        storage._tensorsan = record

    def serials(self, tensors: Sequence[Tensor | None]) -> Sequence[int | None]:
        """For each tensor whose record the native hook wrote: a number that changes with each write."""
        return [None] * len(tensors)

    def snapshot(self, tensors: Sequence[Tensor | None]) -> Callable[[], Sequence[float | TensorValue | None]]:
        """Call it once what these tensors hold now has been counted.

        For each whose record the native hook wrote, it gives the largest magnitude, or the value if that is not finite
        or not exact.
        """
        return functools.partial(list, [None] * len(tensors))

    def overridden(self, storage: Any) -> None:
        """An inner trace has written its own record."""

    def drop_dead(self) -> None:
        """Let go of the records of storages that have been freed."""


class InnerRecords(Records):
    """Of a trace inside others, whose records of the same storages are then out of date."""

    def __init__(self, outer: Sequence[Records]) -> None:
        self._outer = outer

    def set(self, storage: Any, record: TensorValue | Buffer) -> None:
        super().set(storage, record)
        for each in self._outer:
            each.overridden(storage)


class SeparateRecords(Records):
    """For a capture or a replay, which must not change the records of the program's own run."""

    def __init__(self) -> None:
        self.all: weakref.WeakKeyDictionary[Any, TensorValue | Buffer] = weakref.WeakKeyDictionary()

    def get(self, storage: Any) -> TensorValue | Buffer | None:
        return self.all.get(storage)

    def set(self, storage: Any, record: TensorValue | Buffer) -> None:
        self.all[storage] = record
