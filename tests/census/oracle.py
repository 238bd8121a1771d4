"""The census as NumPy and ml_dtypes see it, and values that put it to the test."""

import dataclasses

import ml_dtypes
import numpy as np

import tensorsan as ts
from tensorsan import formats
from tensorsan._census import has_kernel, is_finite
from tensorsan._views import StridedView, adapt

PARTS = {"complex128": "float64", "complex64": "float32", "complex32": "float16", "bcomplex32": "bfloat16"}


# Older releases of ml_dtypes lack a few formats.
NAMES = [format.name for format in formats.FORMATS if hasattr(ml_dtypes, format.name) or hasattr(np, format.name)]


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def expected(array, keep=None):
    """Return the fields of a Census, in order, of the values where `keep` is true."""
    array = np.asarray(array)
    keep = np.ones(array.shape, bool) if keep is None else np.broadcast_to(keep, array.shape)
    name = array.dtype.name
    part = dtype_of(PARTS.get(name, name))
    stored = np.ascontiguousarray(
        array.astype(array.dtype.newbyteorder("=")) if array.dtype.byteorder == ">" else array
    )
    stored = stored.reshape(-1).view(part).reshape(array.size, 2 if name in PARTS else 1)[keep.reshape(-1)]
    with np.errstate(invalid="ignore"):
        values = stored.astype(np.float64)
    size = np.abs(values)
    if formats.get(name).is_float:
        limits = ml_dtypes.finfo(part)
        at_max, subnormal = size == float(limits.max), (size > 0) & (size < float(limits.smallest_normal))
    else:
        largest = 1 if name in ("bool", "int1") else int(ml_dtypes.iinfo(part).max)
        exact = stored if part.kind in "iu" else values
        at_max, subnormal = (exact >= largest) | (exact <= -largest), size < 0
    nan = np.isnan(values).any(1)
    posinf = np.isposinf(values).any(1) & ~nan
    neginf = np.isneginf(values).any(1) & ~nan & ~posinf
    bad = np.flatnonzero(keep)[nan | posinf | neginf]
    counts = [int(each.sum()) for each in (nan, posinf, neginf, (size == 0).all(1), subnormal.any(1), at_max.any(1))]
    first = tuple(map(int, np.unravel_index(bad[0], array.shape))) if len(bad) else None
    return len(values), *counts, float(size[np.isfinite(size)].max(initial=0)), first, first is None


def assert_census(x, array, keep=None):
    wanted = expected(array, keep)
    assert dataclasses.astuple(ts.census(x)) == wanted
    # A check gets its verdict by a shorter way.
    if isinstance(view := adapt(x, has_kernel), StridedView) and view.format.has_nan:
        assert is_finite(view) == wanted[-1]


def expected_counts(array):
    """The same, as a kernel returns it."""
    _, *counts, first, _ = expected(array)
    return *counts, -1 if first is None else int(np.ravel_multi_index(first, array.shape) if first else 0)


def from_patterns(name, patterns):
    dtype = dtype_of(name)
    return np.asarray(patterns, f"u{dtype.itemsize // (2 if name in PARTS else 1)}").view(dtype)


def edge_patterns(name):
    """The patterns on both sides of every boundary between classes, in both signs."""
    format = formats.get(name)
    mask, normal = (1 << format._part_bits) - 1, 1 << format.mantissa_bits
    if name == "bool":
        return [0, 1]
    near = [(edge + step) & mask for edge in (0, normal, format._max_pattern, mask >> 1) for step in (-1, 0, 1, 2)]
    return sorted({*near, *(pattern ^ (mask + 1 >> 1) for pattern in near)})


def sample(name, count, seed=0, edges=0.3):
    """Small finite values, with edge patterns in a fraction `edges` of the places."""
    random, format = np.random.default_rng(seed), formats.get(name)
    lanes = count * (2 if format.is_complex else 1)
    patterns = random.integers(0, format._max_pattern // 2 + 1, lanes, dtype=np.uint64)
    chosen = random.random(lanes) < edges
    patterns[chosen] = random.choice(np.array(edge_patterns(name), np.uint64), chosen.sum())
    return from_patterns(name, patterns)


def pack(array):
    """Pack values of under 8 bits, low bits first."""
    bits = np.unpackbits(array.reshape(-1, 1).view(np.uint8), axis=1, bitorder="little")
    return np.packbits(bits[:, : formats.get(array.dtype).bits], bitorder="little")
