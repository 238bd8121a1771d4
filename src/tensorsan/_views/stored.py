"""How the values of a format lie in memory, and what their bit patterns decode to."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from tensorsan.formats import Format, _Kind

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Storage:
    """Hashed by identity, for speed, so make one with `storage()`, which reuses them."""

    format: Format
    stride_bits: int
    """The unit of a view's strides: 1, 8 or `value_bits`."""
    packed: bool
    """Values of under 8 bits share bytes, low bits first. Otherwise each has a byte to itself."""
    swapped: bool
    negated: tuple[bool, bool]
    """Whether the real and the imaginary part are stored with the opposite sign."""

    @property
    def value_bits(self) -> int:
        return self.format.bits if self.packed else max(self.format.bits, 8)

    def in_bits(self) -> Storage:
        return storage(self.format, 1, self.packed, self.swapped, self.negated)


@cache
def storage(
    format: Format,
    stride_bits: int,
    packed: bool = False,
    swapped: bool = False,
    negated: tuple[bool, bool] = (False, False),
) -> Storage:
    return Storage(format, stride_bits, packed, swapped, negated)


def decode(format: Format, parts: list[NDArray[Any]]) -> NDArray[Any]:
    """Return the numbers for bit patterns: one array of them, or two for a complex format."""
    import numpy as np  # here, since a scan may take less time than this import

    real, *imaginary = (_decode_part(format, np.asarray(patterns)) for patterns in parts)
    if not imaginary:
        return real
    numbers = np.empty(real.shape, np.complex128)
    with np.errstate(invalid="ignore"):  # widening a signalling NaN
        numbers.real, numbers.imag = real, imaginary[0]
    return numbers


def _decode_part(format: Format, patterns: NDArray[Any]) -> NDArray[Any]:
    import numpy as np

    width = format._part_bits
    if width > 16:
        kind = "f" if format.is_float else "i" if format.signed else "u"
        return patterns.astype(f"u{width // 8}").view(f"{kind}{width // 8}")
    return np.asarray(_numbers_by_pattern(format)[patterns.astype(np.intp) & (1 << width) - 1])


@cache
def _numbers_by_pattern(format: Format) -> NDArray[Any]:
    """Built from the table of formats, so that it covers those that the installed ml_dtypes lacks."""
    import numpy as np

    count = 1 << format._part_bits
    if format._kind is _Kind.BOOLEAN:
        return np.arange(count).astype(bool)
    if not format.is_float:
        return np.roll(np.arange(count) - count // 2, count // 2) if format.signed else np.arange(count)
    numbers: NDArray[Any] = np.full(count >> format.signed, np.nan, np.float32)
    numbers[: format._max_pattern + 1] = [format._value(pattern) for pattern in range(format._max_pattern + 1)]
    if format.has_inf:
        numbers[format._max_pattern + 1] = np.inf
    if format.signed:
        numbers = np.concatenate([numbers, -numbers])
    if format._kind is _Kind.NAN_FOR_NEGATIVE_ZERO:
        numbers[count // 2] = np.nan
    return numbers
