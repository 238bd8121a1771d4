"""Sketches: a few numbers for each tensor, from which the distance between two tensors can be estimated."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsan import formats
from tensorsan._census.backends import has_kernel
from tensorsan._errors import TensorsanError
from tensorsan._views import StridedView, adapt, decode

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


class Sketcher:
    """Sketches many tensors, and keeps each result in a slot. Slots count from zero."""

    def __init__(self) -> None:
        self._sketches: list[np.void] = []
        self._lock = threading.Lock()

    def add(self, array: object, floor: float = -math.inf) -> int:
        view = adapt(array, has_kernel)
        if not isinstance(view, StridedView) or view.gpu is not None or view.storage.packed:
            raise TensorsanError(f"{view!r} cannot be sketched: it is not one dense array")
        strides = [stride * view.storage.stride_bits // 8 for stride in view.strides]
        return self._add(view.address, view.format, view.shape, strides, floor)

    def add_strided(
        self,
        address: int,
        dtype: str,
        shape: Sequence[int],
        strides: Sequence[int],
        device: int,
        stream: int,
        floor: float = -math.inf,
    ) -> int:
        try:
            format = formats.get(dtype)
        except ValueError:
            raise TensorsanError(f"{dtype!r} is not a format that can be sketched") from None
        if device != -1:
            raise TensorsanError("only memory on the CPU can be sketched")
        return self._add(address, format, shape, [stride * max(format.bits // 8, 1) for stride in strides], floor)

    def get(self, slot: int) -> np.void:
        return self._sketches[slot]

    def collect(self) -> np.ndarray:
        return np.array(self._sketches, SKETCH)

    def _add(self, address: int, format: formats.Format, shape: Any, strides: list[int], floor: float) -> int:
        width = max(format._part_bits // 8, 1)
        shape, strides = (*shape, 1 + format.is_complex), [*strides, width]
        patterns = np.zeros(0, f"u{width}")
        if all(shape):
            spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
            low, high = sum(span for span in spans if span < 0), sum(span for span in spans if span > 0) + width
            memory: Any = (ctypes.c_char * (high - low)).from_address(address + low)
            patterns = np.ndarray(shape, patterns.dtype, memory, -low, strides).reshape(-1)
        with np.errstate(invalid="ignore"):
            found = _sketch(patterns, np.real(decode(format, [patterns] * (1 + format.is_complex))).astype("f8"), floor)
        with self._lock:
            self._sketches.append(found)
            return len(self._sketches) - 1


def sketch(array: object, floor: float = -math.inf) -> np.void:
    sketcher = Sketcher()
    return sketcher.get(sketcher.add(array, floor))


def _sketch(patterns: np.ndarray, values: np.ndarray, floor: float) -> np.void:
    octets = np.arange(-(-values.size // 8), dtype="u4")
    group = (octets >> 3) * 0x9E3779B1 + 0x7F4A7C15
    group = (group ^ group >> 15) * 0x85EBCA6B
    home = octets & 7 ^ group >> 29
    key = group + home * 0x27D4EB2F
    key = (key ^ key >> 16) * 0x7FEB352D
    lanes = np.arange(8, dtype="u4")
    buckets = (8 * home[:, None] + lanes).reshape(-1)[: values.size]
    signs = 1.0 - 2.0 * (key[:, None] >> 24 + lanes & 1).reshape(-1)[: values.size]
    words = np.pad(patterns, (0, -values.size % 8)).view("u4").reshape(-1, 2 * patterns.itemsize)
    factors = np.array([pow(0x2C1B3C6D, word, 1 << 32) for word in range(words.shape[1])], "u4")
    fingerprint = int((words.astype("u8") * ((key | 1)[:, None] * factors)).sum(dtype="u8"))
    fingerprint = (fingerprint + values.size * 0x9E3779B97F4A7C15) % (1 << 64)
    skipped = ~(np.abs(values) < 2.0**60) | (values <= floor)
    kept = np.where(skipped, 0.0, values)
    sums = np.bincount(buckets, signs * kept, SUMS)
    moments = kept.sum(), np.abs(kept).sum(), (kept * kept).sum(), np.abs(kept).max(initial=0)
    counts = np.isnan(values).sum(), np.isinf(values).sum(), skipped.sum()
    return np.array([(sums, *moments, *counts, fingerprint)], SKETCH)[0]  # type: ignore[no-any-return]
