"""The values that a BLAS routine would read from a buffer, for `check`, `census` and `describe`."""

from __future__ import annotations

import copy
import math
import operator
from typing import Any

from tensorsan import formats
from tensorsan._census import count_all, has_kernel
from tensorsan._census.replicas import one_replica
from tensorsan._views import Foreign, Index, Part, Piece, StridedView, View, Whole, adapt, as_view, placed, storage
from tensorsan._views.dynamo import uncompiled
from tensorsan._views.held import lasting
from tensorsan._views.piece import Band

__all__ = ["matrix", "vector"]

_LIMIT = 1 << 54


def vector(
    x: object,
    n: int,
    inc: int = 1,
    *,
    offset: int = 0,
    stride: int = 0,
    batch: int | None = None,
    points_to: object = None,
) -> View:
    """Element i of batch b is `x[offset + b*stride + i*abs(inc)]`; with `inc=0` there is only one.

    `x` is a dense array or a View, or a list with one for each batch, and then `stride` is ignored. With `points_to`,
    a format, `x` is an array of addresses of such values, on the same device as they are. `batch` defaults to 1, or to
    the length of such a list or array. Nothing is read if `n` or `batch` is not positive, or `x` is None.
    """
    n, inc = _integer("n", n), _integer("inc", inc)
    return _operand(x, (n if inc else min(n, 1),), (abs(inc),), None, offset, stride, batch, points_to)


def matrix(
    a: object,
    m: int,
    n: int,
    ld: int,
    *,
    offset: int = 0,
    stride: int = 0,
    batch: int | None = None,
    order: str = "F",
    uplo: str | None = None,
    unit_diagonal: bool = False,
    points_to: object = None,
) -> View:
    """An m by n matrix whose columns ("F") or rows ("C") start `ld` elements apart. Padding is not read.

    `uplo` is "upper" or "lower" to read one triangle, and `unit_diagonal` leaves out its diagonal.
    Batches are as for `vector`. Indices are [row, column], after the batch if there is one.
    """
    m, n, ld = _integer("m", m), _integer("n", n), _integer("ld", ld)
    if order not in ("F", "C"):
        raise ValueError(f"order is {order!r}; it must be 'F' (by columns) or 'C' (by rows)")
    needed, along = (m, "column") if order == "F" else (n, "row")
    if min(m, n) > 0 and ld < needed:
        raise ValueError(f"ld is {ld}, but a {along} holds {needed} elements")
    strides = (1, ld) if order == "F" else (ld, 1)
    return _operand(a, (m, n), strides, _triangle(m, n, uplo, unit_diagonal), offset, stride, batch, points_to)


def _triangle(m: int, n: int, uplo: str | None, unit_diagonal: bool) -> Band | None:
    if uplo is None:
        if unit_diagonal:
            raise ValueError("a unit diagonal belongs to a triangular matrix; pass uplo too")
        return None
    if str(uplo).lower() in ("u", "upper"):
        return int(bool(unit_diagonal)), n
    if str(uplo).lower() in ("l", "lower"):
        return -m, -int(bool(unit_diagonal))
    raise ValueError(f"uplo is {uplo!r}; it must be 'upper', 'lower' or None")


@uncompiled
def _operand(
    x: Any,
    shape: Index,
    strides: Index,
    band: Band | None,
    offset: int,
    stride: int,
    batch: int | None,
    points_to: object,
) -> View:
    offset, stride = _integer("offset", offset), _integer("stride", stride)
    batch = None if batch is None else _integer("batch", batch)
    if x is None or min(shape) <= 0 or (batch is not None and batch <= 0):
        return as_view(Whole((), (0,)))
    piece: Piece
    if points_to is not None:
        piece = _through_pointers(_buffer(x), formats.get(points_to), batch, shape, strides, offset)
    elif isinstance(x, list | tuple):
        items = [_lay_out(_buffer(item), shape, strides, offset, band) for item in x[: _batches(batch, len(x))]]
        parts = tuple(part for b, item in enumerate(items) for part in placed(item, prefix=(b,)))
        return as_view(Whole(parts, (len(items), *shape), batched=True))
    elif batch in (None, 1):
        piece = _lay_out(_buffer(x), shape, strides, offset, band)
    else:
        piece = _lay_out(_buffer(x), (batch or 1, *shape), (stride, *strides), offset, band)
    piece.band = band
    return as_view(Whole((Part(piece),), piece.shape, batched=len(piece.shape) > len(shape)))


def _batches(batch: int | None, available: int) -> int:
    if batch is not None and batch > available:
        raise ValueError(f"batch is {batch}, but there are only {available} pointers")
    return available if batch is None else batch


def _buffer(x: object) -> StridedView | Foreign:
    """Return a piece of our own whose values lie side by side."""
    if isinstance(x, float | int | complex):
        raise TypeError(f"a BLAS operand is an array, a View or a list of them, not the number {x}")
    piece = one_replica(adapt(x, has_kernel), count_all)
    if isinstance(piece, StridedView) and _is_dense(piece):
        piece = copy.copy(piece)
        piece.owner = lasting(piece.owner)
        return piece
    plain = isinstance(piece, Foreign) and piece.mask is None
    if isinstance(piece, Foreign) and plain and (flat := piece.library.flatten(piece.array)) is not None:
        return Foreign(flat, piece.library, piece.format, (piece.size,), piece.device)
    raise ValueError(f"a BLAS buffer must be one dense block of memory, and this {type(x).__name__} is not")


def _is_dense(view: StridedView) -> bool:
    expected = view.storage.value_bits
    for stride, length in sorted(zip(view.strides, view.shape, strict=True)):
        if length > 1 and stride * view.storage.stride_bits != expected:
            return not all(view.shape)
        expected *= length
    return True


def _lay_out(buffer: StridedView | Foreign, shape: Index, strides: Index, offset: int, band: Band | None) -> Piece:
    spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    first, last = offset + sum(min(span, 0) for span in spans), offset + sum(max(span, 0) for span in spans)
    if first < 0 or last >= buffer.size:
        raise ValueError(f"the layout reads elements {first:,} to {last:,} of a buffer that holds {buffer.size:,}")
    buffer.shape, buffer.band = shape, band
    if isinstance(buffer, Foreign):
        buffer.origin, buffer.layout = (0,) * len(shape), (offset, strides)
    else:
        bits = buffer.storage.value_bits
        buffer.storage, buffer.offset = buffer.storage.in_bits(), offset * bits
        buffer.strides = tuple(stride * bits for stride in strides)
    return buffer


def _through_pointers(
    table: StridedView | Foreign, format: formats.Format, batch: int | None, shape: Index, strides: Index, offset: int
) -> StridedView:
    if not isinstance(table, StridedView):
        raise ValueError(
            f"pointers on {table.device} cannot be followed without the CUDA kernel; pass a list of arrays"
        )
    if table.format.name not in ("int64", "uint64") or table.storage.swapped or table.address % 8:
        raise TypeError(f"an array of pointers must hold aligned 64-bit integers, not {table.format}")
    table.shape = (_batches(batch, math.prod(table.shape)), *shape)
    table.format, table.storage = format, storage(format, 1, format.bits < 8)
    table.strides, table.offset = (0, *(stride * format.bits for stride in strides)), offset * format.bits
    table.indirect = True
    return table


def _integer(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if abs(number) >= _LIMIT:
        raise ValueError(f"{name} is {number}, which overflows any buffer")
    return number
