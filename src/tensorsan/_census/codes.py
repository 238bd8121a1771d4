"""The integer that tells a kernel how values are stored. `native/encoding.h` unpacks it."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tensorsan._census import _native
from tensorsan._views import Storage, StridedView
from tensorsan.formats import Format


class Counts(NamedTuple):
    """What a kernel found in one piece of memory. The public `Census` joins those of an array's pieces."""

    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    zero: int = 0
    subnormal: int = 0
    at_max: int = 0
    max_abs: float = 0.0
    first_bad: int = -1
    """A flat row-major index, or -1."""

    @property
    def bad(self) -> int:
        return self.nan + self.posinf + self.neginf


_native.use_counts_type(Counts)

Request = tuple[int, int, tuple[int, ...], tuple[int, ...], tuple[int, int] | None, int, bool]
"""address, code, shape, strides, and as a View has them: band, offset, indirect."""

NOTHING = Counts()
NULL_POINTER = -2
"""As first_bad: a table of pointers held a null one."""

PACKED = 1 << 28
"""Values of under 8 bits share bytes, low bits first. Without it, each has a byte to itself."""
SWAPPED = 1 << 29
NEGATED_REAL = 1 << 30
NEGATED_IMAGINARY = 1 << 31
BYTE_STRIDES = 1 << 32
BIT_STRIDES = 2 << 32
FIRST_BAD_ONLY = 1 << 34
"""Lets the CPU kernel leave every count but first_bad wrong, which is faster in the cache."""


def total_of(pieces: Sequence[Counts]) -> Counts:
    """The counts of several pieces together. Only the caller knows their order, so it has no `first_bad`."""
    nan, posinf, neginf, zero, subnormal, at_max, max_abs, _ = zip(NOTHING, *pieces, strict=True)
    return Counts(sum(nan), sum(posinf), sum(neginf), sum(zero), sum(subnormal), sum(at_max), max(max_abs))


@cache
def kernel_code(format: Format) -> int:
    """Return the code for values in the machine's byte order, with strides in elements. The flags above modify it."""
    return (
        format._part_bits
        | format.mantissa_bits << 7
        | format._bias << 13
        | format._kind.value << 23
        | format.signed << 26
        | format.is_complex << 27
    )


@cache
def storage_code(storage: Storage) -> int:
    return (
        kernel_code(storage.format)
        | storage.packed * PACKED
        | storage.swapped * SWAPPED
        | storage.negated[0] * NEGATED_REAL
        | storage.negated[1] * NEGATED_IMAGINARY
        | {1: BIT_STRIDES, 8: BYTE_STRIDES}.get(storage.stride_bits, 0)
    )


def request(view: StridedView) -> Request:
    return view.address, storage_code(view.storage), view.shape, view.strides, view.band, view.offset, view.indirect
