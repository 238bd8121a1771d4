"""Arrays that only their own library can read, and the few calls that differ between libraries."""

from __future__ import annotations

import math
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorsan._views.piece import Index, Piece
from tensorsan.formats import Format

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from numpy.typing import NDArray

Region = tuple[slice, ...]


class Library:
    """NumPy, and those that follow it closely, such as CuPy. Others override what differs."""

    def __init__(self, module: ModuleType) -> None:
        self.module: Any = module

    def working_on(self, array: Any) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore") if self.module is np else array.device

    def is_capturing(self, array: Any) -> bool:
        """Whether work on the array would go into a graph instead of running."""
        return hasattr(self.module, "cuda") and bool(self.module.cuda.get_current_stream().is_capturing())

    def patterns(self, array: Any, region: Region, format: Format) -> list[Any]:
        """Return the bit patterns of a region, as signed integers: one array, or two for a complex format."""
        values = self.module.ascontiguousarray(array[(*region, ...)])
        lanes = values.reshape(-1).view(f"{values.dtype.byteorder.strip('|')}i{max(format._part_bits // 8, 1)}")
        lanes = lanes.reshape(*(part.stop - part.start for part in region), 1 + format.is_complex)
        return [lanes[..., part] for part in range(lanes.shape[-1])]

    def cast(self, array: Any, name: str) -> Any:
        return array.astype(name)

    def upload(self, values: NDArray[Any], beside: Any) -> Any:
        return self.module.asarray(values)

    def download(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get() if hasattr(array, "get") else array)

    def flatten(self, array: Any) -> Any | None:
        """Return the values in the order of memory, or None if they do not lie side by side."""
        return array.ravel("K") if array.flags.c_contiguous or array.flags.f_contiguous else None


class Foreign(Piece):
    def __init__(self, array: Any, library: Library, format: Format, shape: Index, device: str) -> None:
        super().__init__(format, tuple(shape), device)
        self.array = array
        self.library = library
        self.origin = (0,) * len(shape)
        self.mask: NDArray[np.bool_] | None = None
        """True where a value does not count."""
        self.layout: tuple[int, Index] | None = None
        """If set, `array` is flat, and these are the offset and strides of the piece in it."""

    @property
    def region(self) -> Region:
        return tuple(slice(start, start + length) for start, length in zip(self.origin, self.shape, strict=True))

    @property
    def size(self) -> int:
        if self.mask is None:
            return super().size
        return math.prod(self.shape) - int(np.count_nonzero(self.mask[self.region]))

    def kept(self) -> NDArray[np.bool_] | None:
        return super().kept() if self.mask is None else ~np.asarray(self.mask[self.region])

    def outline(self) -> Piece:
        if self.mask is None:
            return super().outline()
        frozen = Foreign(None, self.library, self.format, self.shape, self.device)
        frozen.mask = np.array(self.mask[self.region])
        return frozen

    def patterns(self) -> list[Any]:
        """Return the bit patterns, in the library's own arrays. The piece should be a chunk."""
        if self.layout is None:
            return self.library.patterns(self.array, self.region, self.format)
        offset, strides = self.layout
        places = np.ogrid[self.region]
        index = np.asarray(offset + sum(place * stride for place, stride in zip(places, strides, strict=True)))
        begin, end = int(index.min()), int(index.max()) + 1
        picks = self.library.upload(index - begin, self.array)
        return [part[picks] for part in self.library.patterns(self.array, (slice(begin, end),), self.format)]

    def _advance(self, axis: int, steps: int) -> None:
        self.origin = (*self.origin[:axis], self.origin[axis] + steps, *self.origin[axis + 1 :])

    def _axis_to_split(self, limit: int) -> int | None:
        if self.layout is not None:
            spans = [(length - 1) * abs(stride) for length, stride in zip(self.shape, self.layout[1], strict=True)]
            if sum(spans) >= limit:
                return spans.index(max(spans))
        return super()._axis_to_split(limit)
