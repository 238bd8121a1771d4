"""Size arithmetic for buffers."""

import operator

from tensorsan import formats

__all__ = ["align_up", "div_up", "element_size"]


def element_size(dtype: object, library: str | None = None) -> int | float:
    """Return the bytes that one value takes: a fraction for a packed format, such as 0.5 for FP4."""
    bits = formats.get(dtype, library).bits
    return bits / 8 if bits % 8 else bits // 8


def div_up(number: int, divisor: int) -> int:
    """Divide, rounding up."""
    number, divisor = operator.index(number), operator.index(divisor)
    if divisor <= 0:
        raise ValueError(f"the divisor or alignment must be positive, not {divisor}")
    return -(-number // divisor)


def align_up(size: int, alignment: int = 16) -> int:
    """Round up to a multiple of `alignment`, which need not be a power of two."""
    return div_up(size, alignment) * operator.index(alignment)
