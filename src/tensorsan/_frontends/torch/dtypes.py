"""PyTorch's dtypes that can hold a non-finite value, and NumPy's that it can take over."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorsan import formats
from tensorsan._census import kernel_code
from tensorsan.formats import Format

_FLOAT32 = formats.get("float32")

FORMATS = {getattr(torch, f.name): f for f in formats.FORMATS if f.has_nan and hasattr(torch, f.name)}
CODES = {format.name: kernel_code(format) for format in FORMATS.values()}
PROVABLE = {f.name for f in FORMATS.values() if f.has_inf and f._bias == _FLOAT32._bias and not f.is_complex}
"""The real formats with float32's range, for which a bound can prove that a result is finite."""
REALS = {dtype: (f, CODES[f.name], f.name in PROVABLE) for dtype, f in FORMATS.items() if not f.is_complex}
"""The format, its code, and whether it is provable."""
NUMPY_CODES = "?bhilqBHILQefdFD"
"""NumPy's one-letter codes of the dtypes that PyTorch has too."""

_WIDENINGS = {
    (source.name, target.name)
    for source in FORMATS.values()
    for target in FORMATS.values()
    if source.bits < target.bits and source.max <= target.max
}


def keeps_values(source: Format | None, target: Format | None) -> bool:
    """Whether a copy from one format to another holds each value as it is."""
    return source is target or (source is not None and target is not None and (source.name, target.name) in _WIDENINGS)


def from_numpy(array: Any) -> torch.Tensor:
    """A copy, since PyTorch takes neither negative strides nor the other byte order."""
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
