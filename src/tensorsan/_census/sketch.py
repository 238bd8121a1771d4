"""Sketches: a few numbers for each tensor, from which the distance between two tensors can be estimated.

Each value is added, with a pseudo-random sign, to one of 64 sums. The sign and the sum depend only on its row-major
index, so `norm(a["sums"] - b["sums"])` estimates `norm(a - b)` whatever the shapes, strides, formats and devices. The
estimate is exact for up to 64 values. Otherwise its standard error is 9%, or 25% if the difference is in one column.
"""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, cast

import numpy as np

from tensorsan import formats
from tensorsan._census import cuda
from tensorsan._census._native import Sketches, SketchRing
from tensorsan._census.backends import CapturingError, has_kernel, lane_of
from tensorsan._census.codes import kernel_code, storage_code
from tensorsan._errors import TensorsanError
from tensorsan._views import Array, Foreign, Piece, StridedView, Whole, adapt, storage
from tensorsan._views.dynamo import uncompiled
from tensorsan._views.strided import dense_strides

if TYPE_CHECKING:
    from tensorsan._census.driver import Device

SUMS = 64
SKETCH = np.dtype(
    [
        ("sums", "f8", SUMS),
        ("total", "f8"),
        ("magnitude", "f8"),
        ("squares", "f8"),
        ("max_abs", "f8"),
        ("nan", "i8"),
        ("inf", "i8"),
        ("skipped", "i8"),
        ("fingerprint", "u8"),
    ]
)
"""NaN, Inf, magnitudes from 2**60 and values at or below the floor are `skipped`, and taken as 0 in the float fields.
The `fingerprint` hashes all the bits at their row-major indices. A complex value counts as two."""

_rings: dict[Device, SketchRing] = {}
os.register_at_fork(after_in_child=_rings.clear)


class Sketcher(Sketches):
    """Sketches many tensors, on any mix of devices, streams and threads. Each gets a slot, counted from zero.

    `add_strided(address, dtype, shape, strides, device, stream, floor=-inf)` is the fast way in: one native call, with
    strides in elements and device -1 for the CPU. On a GPU it launches on the stream and returns.
    """

    def __init__(self) -> None:
        super().__init__(_CODES, _ring_of, CapturingError)
        self._adopted: dict[int, np.void] = {}

    @property
    def count(self) -> int:
        return self._slots()

    def adopt(self, sketch: np.void) -> int:
        """Give a slot to a sketch that another process made."""
        self._adopted[slot := self.add(np.zeros(1, np.float32))] = sketch
        return slot

    @uncompiled
    def add(self, array: object, floor: float = -math.inf) -> int:
        """Sketch a View, or any dense array that `census` takes, and return its slot."""
        view = _dense_view(adapt(array, has_kernel))
        device, stream = (-1, 0) if view.gpu is None else lane_of(view)
        code = storage_code(view.storage)
        slot = self._add_coded(view.address, code, view.shape, view.strides, view.offset, device, stream, floor)
        if view.lent and device != -1:  # its library may reuse the memory without regard to the stream
            self.get(slot)
        return slot

    def get(self, slot: int) -> np.void:
        """Return one sketch, waiting for it if need be."""
        if not 0 <= slot < self._slots():
            raise IndexError(f"there is no slot {slot}: {self._slots()} tensors have been sketched")
        if slot in self._adopted:
            return self._adopted[slot]
        return cast("np.void", self._copy(slot, 1)[0])

    def collect(self) -> np.ndarray:
        """Wait for all the sketches so far, and return a copy of them by slot."""
        sketches = self._copy(0, self._slots())
        for slot, adopted in self._adopted.items():
            sketches[slot] = adopted
        return sketches

    def _copy(self, first: int, count: int) -> np.ndarray:
        sketches = np.empty(count, SKETCH)
        self._read(first, count, sketches.ctypes.data)
        return sketches


def sketch(array: object, floor: float = -math.inf) -> np.void:
    sketcher = Sketcher()
    return sketcher.get(sketcher.add(array, floor))


class _Codes(dict[str, int]):
    def __missing__(self, name: str) -> int:
        try:
            format = formats.get(name)
        except (TypeError, ValueError):
            raise TensorsanError(f"{name!r} cannot be sketched: it is not a format that tensorsan knows") from None
        if format.bits < 8:
            raise TensorsanError(f"{name!r} cannot be sketched by address, since it may be packed; pass the array")
        return self.setdefault(name, kernel_code(format))


_CODES = _Codes()


def _ring_of(number: int) -> SketchRing:
    device, places = cuda.device(number), SketchRing.CAPACITY
    if device not in _rings:
        memory = device.allocate(places * SketchRing.SLOT_BYTES, places * SketchRing.RESULT_BYTES)
        _rings.setdefault(device, SketchRing(device.gpu, *memory, places, device.ensure_alive))
    return _rings[device]


def _dense_view(array: Array) -> StridedView:
    piece = _only_piece(array) if isinstance(array, Whole) else array
    if isinstance(piece, StridedView) and piece.band is None and not piece.indirect:
        return piece
    if isinstance(piece, Foreign) and piece.kept() is None:
        return _downloaded(piece)
    raise TensorsanError(f"an array of shape {tuple(array.shape)} cannot be sketched: it is not one dense array")


def _only_piece(whole: Whole) -> Piece | None:
    """Return the piece that holds all the values, as the first replica or this rank's shard does."""
    if not whole.parts or whole.implicit_zeros is not None:
        return None
    first = whole.parts[0]
    return first.piece if not first.label and tuple(first.piece.shape) == tuple(whole.shape) else None


def _downloaded(piece: Foreign) -> StridedView:
    """Copy an array that no kernel can read to the host, bit for bit."""
    library, bits = piece.library, max(piece.format._part_bits, 8)
    parts = np.zeros((*piece.shape, 1 + piece.format.is_complex), f"int{bits}")
    if parts.size:
        with library.working_on(piece.array):
            for number, part in enumerate(piece.patterns()):
                parts[..., number] = library.download(library.cast(part, f"int{bits}"))
    stored = storage(piece.format, max(piece.format.bits, 8))
    return StridedView(parts.ctypes.data, stored, piece.shape, dense_strides(piece.shape), parts)
