"""The View: typed memory at an address."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable
from typing import Any

from tensorsan import formats
from tensorsan._views.piece import Index, Part, Piece, Whole
from tensorsan._views.stored import Storage, storage

MAX_AXES = 64
# The kernels measure distances in bits, and keep them under 2**62.
_MAX_BITS = 1 << 62
_new = object.__new__

OnGpu = tuple[int, Storage, Index, Index, int, int]
"""A view that need not keep its owner alive, for when making the View takes too long: address, storage, shape,
strides, GPU and stream."""


class View(Piece):
    """Memory at a raw address, for `check`, `census` and `describe`.

    `dtype` is anything that `formats.get` takes. Without `byte_strides` the values lie in row-major order with no
    gaps. Formats of under 8 bits are packed, low bits first, and dense in their last axis, which has no byte stride.
    `device` is "cpu", "cuda" or "cuda:N"; a view on a GPU needs the `stream` on which its values are written.
    `owner` is kept alive as long as the view is in use.
    """

    address: int
    storage: Storage
    strides: Index
    offset = 0
    """Bits from the address to the first value."""
    indirect = False
    """The address is a table of pointers, one for each index of axis 0, and `offset` counts from each."""
    gpu: int | None
    """The GPU's number; -1 if the address has to tell, and None for host memory."""
    stream: int
    owner: Any
    raw = False
    """No library vouches for the address."""
    lent: bool
    """Once its owner is gone, the memory may be reused before `stream` has got this far."""

    def __init__(
        self,
        address: int,
        dtype: object,
        shape: int | Iterable[int],
        *,
        byte_strides: Iterable[int] | None = None,
        byteorder: str = "=",
        device: str = "cpu",
        stream: object = None,
        owner: object = None,
    ) -> None:
        format = formats.get(dtype)
        if byteorder not in ("=", "<", ">", "|"):
            raise ValueError(f"byteorder is {byteorder!r}; it must be '=', '<' or '>'")
        own_order = dtype[:1] if isinstance(dtype, str) else getattr(dtype, "byteorder", None)
        swapped = ">" in (byteorder, own_order) and format.part_bits > 8
        super().__init__(format, _integers("shape", shape if isinstance(shape, Iterable) else (shape,)), str(device))
        if len(self.shape) > MAX_AXES or min(self.shape, default=0) < 0:
            raise ValueError(f"the shape {self.shape} must have at most {MAX_AXES} axes, and no negative length")
        (self.address,) = _integers("address", (address,))
        self.storage = storage(format, 1, format.bits < 8, swapped)
        self.strides = self._bit_strides(byte_strides)
        self.gpu, self.stream = _gpu_and_stream(self.device, stream)
        self.owner, self.raw, self.lent = owner, True, True
        self._validate_extent()

    @classmethod
    def of(
        cls,
        address: int,
        storage: Storage,
        shape: Index,
        strides: Index,
        owner: object,
        gpu: int | None = None,
        stream: int = 0,
        lent: bool = False,
    ) -> View:
        """Make a view of what a library has already validated. This runs once for every array checked."""
        view = _new(cls)
        view.address = address
        view.storage = storage
        view.format = storage.format
        view.shape = shape
        view.strides = strides
        view.owner = owner
        view.gpu = gpu
        view.device = "cpu" if gpu is None else "cuda"
        view.stream = stream
        view.lent = lent
        return view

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

    def _bit_strides(self, byte_strides: Iterable[int] | None) -> Index:
        if byte_strides is None:
            return dense_strides(self.shape, self.format.bits)
        strides = tuple(8 * stride for stride in _integers("byte_strides", byte_strides))
        packed_axis = (self.format.bits,) if self.storage.packed and self.shape else ()
        if len(strides + packed_axis) != len(self.shape):
            why = f": {self.format} is packed, so its last axis has none" if packed_axis else ""
            wanted = len(self.shape) - len(packed_axis)
            raise ValueError(f"the shape {self.shape} takes {wanted} byte_strides, not {len(strides)}{why}")
        return strides + packed_axis

    def _validate_extent(self) -> None:
        if not 0 <= self.address < 1 << 64:
            raise ValueError(f"the address {self.address:#x} is outside the address space")
        empty = not all(self.shape)
        if not (self.address or empty):
            raise ValueError(f"the address is null, but the shape {self.shape} has elements")
        low, high = (0, 0) if empty else self.reach()
        too_large = max(high - low, math.prod(self.shape), *self.shape, *map(abs, self.strides)) >= _MAX_BITS
        if too_large or (not empty and self.address + low // 8 <= 0) or self.address + high // 8 >= 1 << 64:
            strides = tuple(stride // 8 for stride in self.strides)
            raise ValueError(f"the shape {self.shape} and strides {strides} overflow, from address {self.address:#x}")

    def __repr__(self) -> str:
        return f"View({self.address:#x}, {self.format.name!r}, {tuple(self.shape)}, device={self.device!r})"


def dense_strides(shape: Index, unit: int = 1) -> Index:
    return tuple(unit * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def with_lanes(view: View, lanes: int) -> View | Whole:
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


def _integers(what: str, numbers: Iterable[Any]) -> Index:
    try:
        return tuple(map(operator.index, numbers))
    except TypeError as error:
        raise TypeError(f"a View's {what} must be given in integers: {error}") from None


def _gpu_and_stream(device: str, stream: Any) -> tuple[int | None, int]:
    if device == "cpu":
        if stream is not None:
            raise ValueError("a View on the CPU has no stream; pass device='cuda' for GPU memory")
        return None, 0
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise ValueError(f"device is {device!r}; a View can be on 'cpu', 'cuda' or 'cuda:N'")
    if stream is None:
        raise ValueError("a View on a GPU needs the stream that writes its values; pass stream=0 for the default one")
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    (handle,) = _integers("stream", (getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)),))
    if not 0 <= handle < 1 << 64:
        raise ValueError(f"the stream {handle} is not a CUDA stream handle")
    return int(match[1] or -1), handle
