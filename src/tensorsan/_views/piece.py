"""What a census runs over: a piece that one backend can count, or a whole made of several."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from tensorsan.formats import Format

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Index = tuple[int, ...]
Band = tuple[int, int]
"""Of the last two axes, only values with band[0] <= column - row <= band[1] belong to the piece."""
HasKernel = Callable[[str], bool]
"""Says whether memory on "cpu" or on "cuda" can be read directly. If not, the array's library has to read it."""


class NoDataError(ValueError):
    """An array has a shape and a format, but no values."""


class Piece:
    """Values of one format on one device. By itself it is only their outline, which keeps no memory alive."""

    band: Band | None = None

    def __init__(self, format: Format, shape: Index, device: str, band: Band | None = None) -> None:
        self.format = format
        self.shape = shape
        self.device = device
        self.band = band

    @property
    def size(self) -> int:
        if self.band is None:
            return math.prod(self.shape)
        import numpy as np

        *batch, rows, columns = self.shape
        row = np.arange(rows)
        begin, end = np.clip(row + self.band[0], 0, columns), np.clip(row + self.band[1] + 1, 0, columns)
        return math.prod(batch) * int(np.maximum(end - begin, 0).sum())

    def kept(self) -> NDArray[np.bool_] | None:
        """Return which places hold a value of the piece, or None if all do."""
        if self.band is None:
            return None
        import numpy as np

        diagonal = np.arange(self.shape[-1]) - np.arange(self.shape[-2])[:, None]
        return np.broadcast_to((diagonal >= self.band[0]) & (diagonal <= self.band[1]), self.shape)

    def outline(self) -> Piece:
        """Return what is needed to read this piece's census later."""
        return Piece(self.format, self.shape, self.device, self.band)

    def narrow(self, axis: int, start: int, stop: int) -> Self:
        part = copy.copy(self)
        part.shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        if self.band is not None:
            shift = {len(self.shape) - 2: start, len(self.shape) - 1: -start}.get(axis, 0)
            part.band = self.band[0] + shift, self.band[1] + shift
        part._advance(axis, start)
        return part

    def chunks(self, limit: int) -> Iterator[tuple[Index, Self]]:
        """Yield chunks that take room for at most `limit` values, each with the index at which it starts."""
        waiting = [((0,) * len(self.shape), self)] if all(self.shape) else []
        while waiting:
            origin, chunk = waiting.pop()
            axis = chunk._axis_to_split(limit)
            if axis is None:
                yield origin, chunk
                continue
            length = chunk.shape[axis]
            half = 1 << (length - 1).bit_length() - 1  # so most chunks share one shape, and JAX compiles few
            later = (*origin[:axis], origin[axis] + half, *origin[axis + 1 :])
            waiting += [(later, chunk.narrow(axis, half, length)), (origin, chunk.narrow(axis, 0, half))]

    def _advance(self, axis: int, steps: int) -> None:
        """Make the piece start further along an axis."""

    def _axis_to_split(self, limit: int) -> int | None:
        if math.prod(self.shape) <= limit:
            return None
        return next(axis for axis, length in enumerate(self.shape) if length > 1)


@dataclass(frozen=True)
class Part:
    piece: Piece
    place: Callable[[Index], Index] = tuple
    """Turns an index of the piece into one of the whole."""
    label: str = ""
    """Follows the whole's name, such as "['weight']" for a field."""


@dataclass(frozen=True)
class Whole:
    """An array in several pieces, or in one that needs explaining: shards, fields, batches, stored values."""

    parts: tuple[Part, ...]
    shape: tuple[Any, ...]
    kind: str = ""
    """A word for messages, such as "sparse"."""
    implicit_zeros: int | None = None
    """For a sparse array, whose pieces do not have its shape: how many zeros it does not store."""
    batched: bool = False

    def __repr__(self) -> str:
        formats = "/".join(dict.fromkeys(part.piece.format.name for part in self.parts)) or "empty"
        return f"<{formats} values of shape {tuple(self.shape)}>"

    def outline(self) -> Whole:
        return replace(self, parts=tuple(replace(part, piece=part.piece.outline()) for part in self.parts))


Array = Piece | Whole


def parts_of(array: Array) -> Sequence[Part]:
    return array.parts if isinstance(array, Whole) else (Part(array),)


def pieces_of(array: Array) -> list[Piece]:
    return [part.piece for part in array.parts] if isinstance(array, Whole) else [array]


def placed(array: Array, prefix: Index = (), origin: Index = (), label: str = "") -> list[Part]:
    """Return an array's parts as parts of a larger one, in which it starts at `origin` after indexing by `prefix`."""

    def outer(part: Part) -> Part:
        def place(index: Index) -> Index:
            inner = part.place(index)
            return (*prefix, *(map(sum, zip(inner, origin, strict=True)) if origin else inner))

        return Part(part.piece, place, label + part.label)

    return [outer(part) for part in parts_of(array)]
