"""Prepares an output that a plain sketch would misjudge: integers, masks, infinities and huge numbers."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tensorsan._trace.results import Array

LEAST_FILL = 1000.0
_FILL_OVER_DATA = 100
_LARGEST_SKETCHED = 2.0**50
LARGEST_COMPARED = 1e140
"""The squares of larger numbers overflow."""


class Prepared(NamedTuple):
    arrays: list[Array]
    scale: float = 1.0
    """By which they were multiplied."""
    fill: float | None = None
    """The real array's, if it has a mask."""


def needs_preparing(sketch: np.void, dtype: str) -> bool:
    is_narrow_integer = "int" in dtype and dtype != "int64"
    return is_narrow_integer or bool(sketch["skipped"] > sketch["nan"] or (has_fill(sketch) and "int" not in dtype))


def has_fill(sketch: np.void) -> bool:
    """Whether nearly all of the energy lies in elements that equal a large negative extreme."""
    fill, squares = float(sketch["max_abs"]), sketch["squares"]
    return fill >= LEAST_FILL and bool(abs(sketch["total"] * fill + squares) < 1e-2 * squares)


def prepare(arrays: list[Any]) -> Prepared:
    """The arrays are one value's: the real one, then its shadows."""
    values = [on_host(array) for array in arrays]
    if values[0].dtype.kind in "iu":
        # The same integers in any width then have the same fingerprint.
        return Prepared([each.astype(np.int64) for each in values])
    values = [each.astype(np.complex128).view(np.float64) if each.dtype.kind == "c" else each for each in values]
    values = [each.astype(np.float64) for each in values]
    masks = [_mask_in(each) for each in values]
    fill = float(values[0][masks[0]].min()) if masks[0].any() else None
    data = [each[np.isfinite(each) & ~mask] for each, mask in zip(values, masks, strict=True)]
    largest = max(float(np.abs(each).max(initial=0)) for each in data)
    scale = 2.0 ** -math.ceil(math.log2(largest)) if largest > _LARGEST_SKETCHED else 1.0
    found = []
    for each, mask, rest in zip(values, masks, data, strict=True):
        # A number of the usual size stands for each fill and infinity, so that its place and sign count.
        usual = float(np.sqrt(np.mean(np.square(rest * scale)))) if rest.size else 0.0
        found.append(
            np.where(mask, -(usual or 1) * _shares(each, mask), np.where(np.isposinf(each), usual or 1, each * scale))
        )
    return Prepared(found, scale, fill)


def on_host(array: Any) -> Array:
    if hasattr(array, "detach"):
        array = array.detach().cpu().resolve_conj().resolve_neg()
        array = array.double() if array.is_floating_point() else array
    return np.atleast_1d(np.asarray(array))


def _shares(values: Array, mask: Array) -> Array:
    """What a softmax makes of each row that is masked whole, over an even share. Elsewhere the fill does not count."""
    found = np.ones(values.shape)
    if values.ndim > 1 and (whole := mask.all(-1)).any():
        with np.errstate(invalid="ignore"):
            weights = np.exp(values[whole] - values[whole].max(-1, keepdims=True))
        # A row of -Inf has no softmax, and no row that has one is 2 throughout.
        found[whole] = np.nan_to_num(weights / weights.mean(-1, keepdims=True), nan=2.0)
    return found


def _mask_in(values: Array) -> Array:
    """-Inf, and two or more elements with one value that lies far below all the others."""
    finite = np.isfinite(values)
    least = values[finite].min(initial=0)
    filled = finite & (values <= 0.99 * least) if least <= -LEAST_FILL else np.zeros_like(finite)
    rest = np.abs(values[finite & ~filled])
    is_mask = filled.sum() > 1 and rest.size > 0 and rest.max() * _FILL_OVER_DATA <= -least
    found: Array = np.isneginf(values) | (filled & is_mask)
    return found
