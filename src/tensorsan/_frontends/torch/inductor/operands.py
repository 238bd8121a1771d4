"""Keeps a compiled graph's inputs until its censuses have arrived, so that it can be replayed."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from tensorsan._frontends.torch.inductor.private import version_of


class _Held(NamedTuple):
    """A tensor of the program's. It serves only if it is still there and has not been written to."""

    reference: weakref.ref[Tensor]
    version: int


class Operands:
    def __init__(self, inputs: Sequence[Any], copied: Collection[int], *, keep_alive: bool) -> None:
        self.copied_bytes = sum(inputs[position].nbytes for position in copied)
        self._alive = list(inputs) if keep_alive else []
        self._items = [
            each.detach().clone() if position in copied else _Held(weakref.ref(each), version_of(each))
            if isinstance(each, Tensor) else each
            for position, each in enumerate(inputs)
        ]  # fmt: skip
        self.exact = keep_alive or not any(type(each) is _Held for each in self._items)
        """Whether they are sure to be what the graph read. Not every write raises a tensor's version."""

    def get(self) -> list[Any] | None:
        found = []
        for item in self._items:
            if type(item) is not _Held:
                found.append(item)
            elif (tensor := item.reference()) is not None and version_of(tensor) == item.version:
                found.append(tensor)
            else:
                return None
        return found


def held(inputs: Sequence[Any], overwritten: Collection[int], room: float) -> Operands | None:
    """For a call that is judged as soon as it returns."""
    copied = {position for position in overwritten if isinstance(inputs[position], Tensor)}
    fits = sum(inputs[position].nbytes for position in copied) <= room
    return Operands(inputs, copied, keep_alive=True) if fits else None


def copied(inputs: Sequence[Any], overwritten: Collection[int], room: int, *, backward: bool) -> Operands | None:
    """For a call that a GPU will finish later: as many copies as fit, and no tensor lives longer than it would."""
    sizes = {position: each.nbytes for position, each in enumerate(inputs) if isinstance(each, Tensor)}
    if sum(sizes.values()) <= room:
        return Operands(inputs, sizes, keep_alive=False)
    data = [position for position in sizes if not isinstance(inputs[position], Parameter)]
    # A backward pass frees its inputs as it goes.
    chosen = {*(each for each in overwritten if each in sizes), *(data if backward else ())}
    room -= sum(sizes[position] for position in chosen)
    if room < 0:
        return None
    for position in sorted(set(data) - chosen, key=sizes.__getitem__):
        if (room := room - sizes[position]) >= 0:
            chosen.add(position)
    return Operands(inputs, chosen, keep_alive=False)
