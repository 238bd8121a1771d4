"""`describe`: one readable line for an array."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorsan._census import Census, census_of_each, count_all, has_kernel, portable
from tensorsan._census.replicas import one_replica
from tensorsan._census.values import all_values, values_by_chunk
from tensorsan._checks import wording
from tensorsan._render import printable
from tensorsan._views import Array, Foreign, NoDataError, Piece, Whole, adapt, parts_of, pieces_of
from tensorsan._views.containers import Walk, leaves_of
from tensorsan._views.dynamo import uncompiled
from tensorsan._views.replicas import has_replicas


@uncompiled
def describe(x: object, *, values: int = 8) -> str:
    """Return one line: format, shape, device, range, mean, deviation and whatever is abnormal.

    The values follow if there are at most `values`. A container gets a line for each array.
    """
    if operator.index(values) < 0:
        raise ValueError(f"values is {values}; it cannot be negative")
    leaves = leaves_of(x, "x", has_kernel, _KeepingEmpty)
    censuses = census_of_each([array for _, _, array in leaves])
    lines = []
    for (path, source, array), census in zip(leaves, censuses, strict=True):
        text = array.kind if isinstance(array, _NoData) else _line(source, array, census, values)
        lines.append(printable(text if path == "x" else f"{path[1:].removeprefix('.')}: {text}"))
    return "\n".join(lines) or f"{type(x).__name__} with no arrays"


class _NoData(Whole):
    pass


class _KeepingEmpty(Walk):
    def refuse(self, x: Any, path: str, error: Exception) -> None:
        if not isinstance(error, NoDataError):
            return super().refuse(x, path, error)
        known = f"{str(x.dtype).removeprefix('torch.')} {wording.index(x.shape)}: " if hasattr(x, "dtype") else ""
        return self.leaves.append((path, x, _NoData((), (), f"{known}{error}")))


def _line(source: object, array: Array, census: Census, most_values: int) -> str:
    everywhere, array = array, one_replica(array, count_all)
    facts = [wording.outline(array)]
    if census.size > 1 and census.size > census.nan + census.posinf + census.neginf:
        facts.append(_statistics(source, array, census))
    if census.size and census.zero == census.size:
        facts.append("all zero")
    saturated = census.at_max if all(piece.format.is_float for piece in pieces_of(array)) else 0
    odd = wording.non_finite(census) + wording.counted({"subnormal": census.subnormal, "at the maximum": saturated})
    if odd:
        first = f" (first non-finite at {wording.index(census.first_bad)})" if census.first_bad else ""
        facts.append(", ".join(odd) + first)
    facts += [part.label.strip(" ()") for part in parts_of(array) if has_replicas(everywhere) and part.label]
    if (shown := _values(array, most_values)) is not None:
        facts.append(shown)
    return "; ".join(facts)


def _values(array: Array, most: int) -> str | None:
    parts = array.parts if isinstance(array, Whole) else ()
    if isinstance(array, Whole) and (array.implicit_zeros is not None or any(part.label for part in parts)):
        return None
    if not 0 < sum(math.prod(piece.shape) for piece in pieces_of(array)) <= most:
        return None
    if isinstance(array, Piece):
        flat = all_values(array)
    else:
        placed = (zip(map(p.place, np.ndindex(p.piece.shape)), all_values(p.piece), strict=True) for p in parts)
        flat = [value for _, value in sorted(pair for pairs in placed for pair in pairs)]
    return wording.index(map(wording.number, flat)) if array.shape else wording.number(flat[0])


def _statistics(source: object, array: Array, census: Census) -> str:
    """Of the finite values; for complex ones, of their moduli."""
    # Dividing by a power of two near the largest keeps squares in range, and changes no digit.
    exponent = math.frexp(_largest(source, array, census))[1]
    summaries = [summary for chunk in _chunks(source, array) if (summary := _summarise(*chunk, exponent))[0]]
    if isinstance(array, Whole) and array.implicit_zeros:
        summaries.append((array.implicit_zeros, 0.0, 0.0, 0.0, 0.0))
    if not summaries:
        return "no finite value"
    counts, means, squares, lows, highs = map(np.array, zip(*summaries, strict=True))
    mean = np.average(means, weights=counts)
    deviation = math.sqrt((squares + counts * (means - mean) ** 2).sum() / counts.sum())
    with np.errstate(over="ignore"):
        mean, deviation = np.ldexp([mean, deviation], exponent)
    numbers = map(_figure, (lows.min(), highs.max(), mean, deviation))
    what = "modulus " if any(piece.format.is_complex for piece in pieces_of(array)) else ""
    return what + "{} to {}, mean {}, deviation {}".format(*numbers)


def _largest(source: object, array: Array, census: Census) -> float:
    """The census also takes in the finite part of a complex value that is not finite, which may dwarf the rest."""
    if census.finite or not any(piece.format.is_complex for piece in pieces_of(array)):
        return census.max_abs
    kept = (values[library.isfinite(values)] for values, library in _chunks(source, array))
    return max((float(abs(part).max()) for each in kept if len(each) for part in (each.real, each.imag)), default=0.0)


def _figure(value: float) -> str:
    """The modulus of a finite complex128 may be too large for a float."""
    return wording.number(value) if math.isfinite(value) else f"over {wording.number(sys.float_info.max)}"


def _chunks(source: object, array: Array) -> Iterator[tuple[Any, Any]]:
    """Yield flat chunks, each with its library's module. A framework's real floats stay on their device."""
    if any(piece.device == "cuda" for piece in pieces_of(array)):
        array = one_replica(adapt(source, lambda device: device == "cpu"), count_all)
    for piece in pieces_of(array):
        format = piece.format
        on_device = isinstance(piece, Foreign) and piece.device != "cpu" and piece.layout is None
        if isinstance(piece, Foreign) and on_device and format.is_float and format.bits >= 8 and not format.is_complex:
            library, wide = piece.library, f"float{max(format.bits, 32)}"
            with library.working_on(piece.array):
                for _, chunk in piece.chunks(portable.CHUNK_VALUES):
                    yield library.cast(piece.array[chunk.region], wide).reshape(-1), library.module
        else:
            for values in values_by_chunk(piece):
                with np.errstate(all="ignore"):
                    yield (values if format.is_complex else values.astype(np.float64)), np


def _summarise(values: Any, library: Any, exponent: int) -> tuple[int, float, float, float, float]:
    """Return the count, the scaled mean and sum of squared deviations, and the extremes."""
    finite = library.isfinite(values)
    count = int(finite.sum())
    if not count:
        return 0, 0.0, 0.0, 0.0, 0.0
    # In two steps: the whole factor may itself be out of range.
    scaled = library.where(finite, values, 0) * 2.0 ** -(exponent // 2) * 2.0 ** (exponent // 2 - exponent)
    if library is np and np.iscomplexobj(values):
        with np.errstate(over="ignore"):
            values, scaled = abs(values), abs(scaled)
    mean = float(scaled.sum()) / count
    squares = float((library.where(finite, scaled - mean, 0) ** 2).sum())
    low, high = library.where(finite, values, math.inf).min(), library.where(finite, values, -math.inf).max()
    return count, mean, squares, float(low), float(high)
