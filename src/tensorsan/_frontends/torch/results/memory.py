"""What is known of each storage: the result that it holds, and its shadows."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tensorsan._frontends.torch.private import address_of, dense_parts, uncompiled

Layout = tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype]


class Memory(weakref.ref):  # type: ignore[type-arg]
    """It ends with its storage, so no shadow outlives its tensor."""

    __slots__ = (
        "is_old",
        "is_weight",
        "key",
        "nbytes",
        "result",
        "shadow_dtype",
        "shadows",
        "trained",
        "views",
        "writes",
    )

    key: int
    result: int
    """The last that was written to it, or -1."""
    views: dict[Layout, int] | None
    """The results that are parts or rearrangements of what it holds now."""
    writes: int
    is_old: bool
    """Whether it was there before the recording."""
    is_weight: bool
    trained: bool
    """Whether only its updates read its shadows, so that a long run does not drift from them."""
    shadows: list[Tensor] | None
    """Flat, with the storage's elements in their places. None while the real values serve."""
    shadow_dtype: torch.dtype | None
    """The real dtype for which they stand."""
    nbytes: int


class Memories:
    def __init__(self) -> None:
        self.by_address: dict[int, Memory] = {}
        self.shadow_bytes = 0
        """Of one lane."""

    def of(self, tensor: Tensor) -> Memory:
        storage = tensor.untyped_storage()
        return self.by_address.get(address_of(storage)) or self.made(storage, -1)

    @uncompiled
    def made(self, storage: Any, result: int) -> Memory:
        """Take up a storage that holds this result, or none."""
        memory = Memory(storage, self._ended)
        memory.key, memory.result, memory.writes, memory.is_old = address_of(storage), result, 0, result < 0
        memory.views = memory.shadows = memory.shadow_dtype = None
        memory.is_weight = memory.trained = False
        self.by_address[memory.key] = memory
        return memory

    def set_shadows(self, tensor: Tensor, shadows: list[Tensor]) -> None:
        memory = self.of(tensor)
        self.drop_shadows(memory)
        memory.shadows, memory.shadow_dtype, memory.nbytes = shadows, tensor.dtype, tensor.untyped_storage().nbytes()
        self.shadow_bytes += shadows[0].nbytes

    def drop_shadows(self, memory: Memory) -> None:
        if memory.shadows:
            self.shadow_bytes -= memory.shadows[0].nbytes
        memory.shadows = None

    def forget(self, tensor: Tensor) -> None:
        """Something unseen may write it, so it counts as an input when it is next read."""
        memory = self.of(tensor)
        memory.result, memory.views = -1, None
        self.drop_shadows(memory)

    def forget_all(self) -> None:
        for memory in list(self.by_address.values()):
            memory.result, memory.views = -1, None
            self.drop_shadows(memory)

    def clear(self) -> None:
        self.forget_all()
        self.by_address.clear()

    @uncompiled
    def _ended(self, memory: Any) -> None:
        self.drop_shadows(memory)
        if self.by_address.get(key := memory.key) is memory:
            del self.by_address[key]


def layout_of(tensor: Tensor) -> Layout:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype  # type: ignore[return-value]


def fills_storage(tensor: Tensor) -> bool:
    return tensor.nbytes >= tensor.untyped_storage().nbytes()


def is_plain(item: object) -> bool:
    """Whether it is a dense tensor with memory of its own."""
    return isinstance(item, Tensor) and not is_lazy(item) and bool(parts := dense_parts(item)) and parts[0] is item  # type: ignore[index]


def parts_of(items: Any) -> list[Tensor]:
    return [
        part for item in items if isinstance(item, Tensor) and not is_lazy(item) for part in dense_parts(item) or ()
    ]
