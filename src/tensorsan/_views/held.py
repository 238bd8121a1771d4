"""Keeps a PyTorch tensor's memory for a view that outlives the call which made it."""

from __future__ import annotations

from typing import Any

from tensorsan._views.piece import NoDataError


class HeldStorage:
    """The tensor itself is no owner: `.data =` and `Module.to` give it another storage, and `resize_` moves that."""

    def __init__(self, tensor: Any) -> None:
        self._storage = tensor.untyped_storage()
        self._place = self._storage.data_ptr(), self._storage.nbytes()

    def require_in_place(self) -> None:
        if (self._storage.data_ptr(), self._storage.nbytes()) != self._place:
            raise NoDataError("this operand holds no data: its tensor's storage was freed or moved; make it again")


def lasting(owner: object) -> object:
    return HeldStorage(owner) if hasattr(owner, "untyped_storage") else owner
