"""The view that a kernel reads: typed memory at an address, with strides."""

from __future__ import annotations

import math

from tensorsan._views.piece import Index, Part, Piece, Whole
from tensorsan._views.stored import Storage

MAX_AXES = 64

OnGpu = tuple[int, Storage, Index, Index, int, int]
"""A view that need not keep its owner alive, for when making the object takes too long: address, storage, shape,
strides, GPU and stream."""


class StridedView(Piece):
    """It validates nothing, since one is made for every array checked: a library or `View` has done that."""

    offset = 0
    """Bits from the address to the first value."""
    indirect = False
    """The address is a table of pointers, one for each index of axis 0, and `offset` counts from each."""
    raw = False
    """No library vouches for the address."""
    any_context = False
    """Its library allocates in whichever CUDA context is current, so the address has to tell which."""

    def __init__(
        self,
        address: int,
        storage: Storage,
        shape: Index,
        strides: Index,
        owner: object,
        gpu: int | None = None,
        stream: int = 0,
        lent: bool = False,
    ) -> None:
        self.address = address
        self.storage = storage
        self.format = storage.format
        self.shape = shape
        self.strides = strides
        self.owner = owner
        self.gpu = gpu
        """The GPU's number; -1 if the address has to tell, and None for host memory."""
        self.device = "cpu" if gpu is None else "cuda"
        self.stream = stream
        self.lent = lent
        """Once its owner is gone, the memory may be reused before `stream` has got this far."""

    def reach(self) -> tuple[int, int]:
        """Return the first bit and the bit after the last, counted from the address. The view must not be empty."""
        axes = zip(self.shape[self.indirect :], self.strides[self.indirect :], strict=True)
        spans = [(length - 1) * stride * self.storage.stride_bits for length, stride in axes]
        return (
            self.offset + sum(span for span in spans if span < 0),
            self.offset + sum(span for span in spans if span > 0) + self.storage.value_bits,
        )

    def outline(self) -> Piece:
        return self if self.lent else Piece(self.format, self.shape, self.device, self.band)

    def _advance(self, axis: int, steps: int) -> None:
        if self.indirect and axis == 0:
            self.address += 8 * steps
        else:
            self.offset += steps * self.strides[axis] * self.storage.stride_bits

    def _axis_to_split(self, limit: int) -> int | None:
        if self.indirect and self.shape[0] > 1:
            return 0
        low, high = self.reach()
        # A GPU's memory is copied gaps and all.
        if self.gpu is not None and high - low > limit * self.storage.value_bits:
            return max(range(len(self.shape)), key=lambda axis: (self.shape[axis] > 1) * abs(self.strides[axis]))
        return super()._axis_to_split(limit)

    def __repr__(self) -> str:
        return f"View({self.address:#x}, {self.format.name!r}, {tuple(self.shape)}, device={self.device!r})"


def dense_strides(shape: Index, unit: int = 1) -> Index:
    return tuple(unit * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def with_lanes(view: StridedView, lanes: int) -> StridedView | Whole:
    """Take each element of a view as `lanes` values side by side, which lengthen its last axis.

    The view's strides must count bits.
    """
    shape, strides, bits = view.shape or (1,), view.strides or (0,), view.storage.value_bits
    merged = (*shape[:-1], shape[-1] * lanes)
    if shape[-1] == 1 or strides[-1] == bits * lanes:
        view.shape, view.strides = merged, (*strides[:-1], bits)
        return view
    view.shape, view.strides = (*shape, lanes), (*strides, bits)
    return Whole((Part(view, lambda index: (*index[:-2], index[-2] * lanes + index[-1])),), merged)
