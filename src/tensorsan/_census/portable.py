"""The census by an array's own library, on its own device, one chunk at a time.

It classifies bit patterns as the kernels do: libraries flush subnormals, and lack `isinf` for some formats.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tensorsan._census.codes import Counts, total_of
from tensorsan._census.result import ravel, unravel
from tensorsan._errors import TensorsanError
from tensorsan._views import Foreign, Index
from tensorsan.formats import Format, _Kind

CHUNK_VALUES = 1 << 21


class _Classes(NamedTuple):
    """A boolean mask for each of the counts, in their order."""

    nan: Any
    posinf: Any
    neginf: Any
    zero: Any
    subnormal: Any
    at_max: Any


def start(piece: Foreign) -> Callable[[], Counts]:
    """Queue the work, and return a function that waits for its result. That holds none of the array's memory."""
    library, format, shape, size = piece.library, piece.format, piece.shape, piece.size
    with library.working_on(piece.array):
        if library.is_capturing(piece.array):
            raise TensorsanError(
                "a check in a GPU graph needs the CUDA kernel; `tensorsan doctor` says why it is not in use"
            )
        tallies = [(origin, chunk.shape, _tally(chunk)) for origin, chunk in piece.chunks(CHUNK_VALUES)]

    def finish() -> Counts:
        chunks, peak, firsts = list[Counts](), 0, list[Index]()
        for origin, chunk_shape, tally in tallies:
            *found, first, lowest, highest = library.download(tally).tolist()
            chunks.append(counts := Counts(*found))
            peak = max(peak, _peak(format, lowest, highest))
            if counts.bad:
                firsts.append(tuple(map(operator.add, origin, unravel(first, chunk_shape) or ())))
        total = total_of(chunks)
        max_abs = format._value(peak) if total.bad < size or peak else 0.0
        return total._replace(max_abs=max_abs, first_bad=ravel(min(firsts), shape) if firsts else -1)

    return finish


def _tally(chunk: Foreign) -> Any:
    """Return six counts, the first bad value's place, and the extremes for `_peak`, in one small array."""
    library, format, kept = chunk.library, chunk.format, chunk.kept()
    integers = "int64" if format._part_bits == 64 else "int32"
    parts = [library.cast(part, integers).reshape(-1) for part in chunk.patterns()]
    if kept is not None:
        kept = library.upload(kept.reshape(-1), chunk.array)
        parts = [part * kept for part in parts]
    classes, ordered = _floats(format, parts) if format.is_float else _integers(format, parts[0])
    if kept is not None:
        classes = classes._replace(zero=classes.zero & kept)
    first = library.cast(classes.nan | classes.posinf | classes.neginf, "int32").argmax()
    ordered = library.module.stack(ordered)
    results = [*(each.sum() for each in classes), first, ordered.min(), ordered.max()]
    return library.module.stack([library.cast(result, integers) for result in results])


def _floats(format: Format, parts: list[Any]) -> tuple[_Classes, list[Any]]:
    width, largest = format._part_bits, format._max_pattern
    sizes = [part & (1 << width - format.signed) - 1 for part in parts]
    never = sizes[0] < 0
    nan = posinf = neginf = never
    if format._kind is _Kind.NAN_FOR_NEGATIVE_ZERO:
        nan = (sizes[0] == 0) & (parts[0] != 0)
    elif format.has_nan:
        nan = _either(size > largest + format.has_inf for size in sizes)
    if format.has_inf:
        posinf = _either(part == largest + 1 for part in parts) & ~nan
        neginf = _either(size > largest for size in sizes) & ~(nan | posinf)
    zero = ~_either(size != 0 for size in sizes) & ~nan if format._has_zero else never
    subnormal = _either((size > 0) & (size < 1 << format.mantissa_bits) for size in sizes)
    at_max = _either(size == largest for size in sizes)
    return _Classes(nan, posinf, neginf, zero, subnormal, at_max), [size * (size <= largest) for size in sizes]


def _integers(format: Format, values: Any) -> tuple[_Classes, list[Any]]:
    largest, top = max(format._max_pattern, 1), 1 << format.bits - 1
    if format.bits < 32:
        values = values & 2 * top - 1
        values = (values ^ top) - top if format.signed else values
    zero = values == 0
    if _is_offset(format):
        at_max, values = values == -1, values ^ -top
    else:
        at_max = (values >= largest) | (values <= -largest)
    never = zero & ~zero
    return _Classes(never, never, never, zero, never, at_max), [values]


def _is_offset(format: Format) -> bool:
    """Wide unsigned integers are moved down by half their range, since not every library can compare them."""
    return not format.is_float and not format.signed and format.bits >= 32


def _peak(format: Format, lowest: int, highest: int) -> int:
    return highest + (1 << format.bits - 1) if _is_offset(format) else max(-lowest, highest)


def _either(masks: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, masks)
