"""The public View: memory that its caller describes, and so has to be validated."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from tensorsan import formats
from tensorsan._views.piece import Array, Index
from tensorsan._views.stored import storage
from tensorsan._views.strided import MAX_AXES, StridedView, dense_strides

# The kernels measure distances in bits, and keep them under 2**62.
_MAX_BITS = 1 << 62


class View:
    """Memory at a raw address, for `check`, `census` and `describe`.

    `dtype` is anything that `formats.get` takes. Without `byte_strides` the values lie in row-major order with no
    gaps. Formats of under 8 bits are packed, low bits first, and dense in their last axis, which has no byte stride.
    `device` is "cpu", "cuda" or "cuda:N"; a view on a GPU needs the `stream` on which its values are written.
    `owner` is kept alive as long as the view is in use.
    """

    __slots__ = ("_array",)
    _array: Array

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
        swapped = ">" in (byteorder, own_order) and format._part_bits > 8
        shape = _integers("shape", shape if isinstance(shape, Iterable) else (shape,))
        if len(shape) > MAX_AXES or min(shape, default=0) < 0:
            raise ValueError(f"the shape {shape} must have at most {MAX_AXES} axes, and no negative length")
        (address,) = _integers("address", (address,))
        stored = storage(format, 1, format.bits < 8, swapped)
        strides = _bit_strides(format, shape, byte_strides)
        view = StridedView(address, stored, shape, strides, owner, *_gpu_and_stream(str(device), stream), lent=True)
        view.device, view.raw = str(device), True
        _validate_extent(view)
        self._array = view

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape)

    def __repr__(self) -> str:
        return repr(self._array)

    def __copy__(self) -> View:
        return self

    # A copy of the owner would not keep the address alive.
    def __deepcopy__(self, memo: object) -> View:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a View cannot be pickled, since its address holds only in this process; pickle the array")


def as_view(array: Array) -> View:
    """Hand out what was laid out here, and keep its insides private."""
    view = object.__new__(View)
    view._array = array
    return view


def _bit_strides(format: formats.Format, shape: Index, byte_strides: Iterable[int] | None) -> Index:
    if byte_strides is None:
        return dense_strides(shape, format.bits)
    strides = tuple(8 * stride for stride in _integers("byte_strides", byte_strides))
    packed_axis = (format.bits,) if format.bits < 8 and shape else ()
    if len(strides + packed_axis) != len(shape):
        why = f": {format} is packed, so its last axis has none" if packed_axis else ""
        raise ValueError(
            f"the shape {shape} takes {len(shape) - len(packed_axis)} byte_strides, not {len(strides)}{why}"
        )
    return strides + packed_axis


def _validate_extent(view: StridedView) -> None:
    if not 0 <= view.address < 1 << 64:
        raise ValueError(f"the address {view.address:#x} is outside the address space")
    empty = not all(view.shape)
    if not (view.address or empty):
        raise ValueError(f"the address is null, but the shape {view.shape} has elements")
    low, high = (0, 0) if empty else view.reach()
    too_large = max(high - low, math.prod(view.shape), *view.shape, *map(abs, view.strides)) >= _MAX_BITS
    if too_large or (not empty and view.address + low // 8 <= 0) or view.address + high // 8 >= 1 << 64:
        strides = tuple(stride // 8 for stride in view.strides)
        raise ValueError(f"the shape {view.shape} and strides {strides} overflow, from address {view.address:#x}")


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
