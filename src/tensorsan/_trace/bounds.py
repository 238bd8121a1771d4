"""How large an op's result can be, given its operands' largest magnitudes.

On a GPU, reading a result costs about half as much as making it. An op in this table that has finite operands and a
bound far below the format's limit has a finite result, which then need not be read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorsan._trace.thresholds import VARIANCE_OVERFLOW
from tensorsan._trace.values import Value


class Bound(NamedTuple):
    """|result| <= constant + first * A + second * B + product * A * B, for operands no larger than A and B.

    With one operand, B is A.
    """

    constant: float = 0.0
    first: float = 0.0
    second: float = 0.0
    product: float = 0.0

    def at(self, a: float, b: float) -> float:
        return self.constant + self.first * a + self.second * b + self.product * a * b


ROUNDING = 1.01
"""A result may be rounded up past its exact bound, in bfloat16 by 1 part in 256."""

_LARGEST_SCALAR = 1e30
"""A kernel may hold a scalar in float32, and 0 times one that overflowed there is NaN."""

Formula = Callable[[int, Sequence[float]], Bound | None]
"""From the number of tensor operands and the scalar operands."""


def _sum(tensors: int, scalars: Sequence[float]) -> Bound | None:
    factor = 1.0
    for scalar in scalars:
        factor *= max(1.0, abs(scalar))
    return Bound(factor, factor) if tensors == 1 else Bound(0.0, factor, factor)


def _product(tensors: int, scalars: Sequence[float]) -> Bound | None:
    return Bound(product=1.0) if tensors == 2 else Bound(first=abs(scalars[0])) if scalars else None


def _power(tensors: int, scalars: Sequence[float]) -> Bound | None:
    # The derivative of a square takes its operand to the power of 1.
    exponent = scalars[0] if tensors == len(scalars) == 1 else None
    return Bound(first=1.0) if exponent == 1 else Bound(product=1.0) if exponent == 2 else None


def _quotient(tensors: int, scalars: Sequence[float]) -> Bound | None:
    """Only where a number is the divisor, as in the derivative of a mean."""
    return Bound(first=1 / abs(scalars[0])) if len(scalars) == 1 and abs(scalars[0]) > 1 / _LARGEST_SCALAR else None


def _fixed(bound: Bound) -> Formula:
    return lambda tensors, scalars: bound


BOUNDS: dict[str, Formula] = {
    "add": _sum,
    "sub": _sum,
    "mul": _product,
    "pow": _power,
    "div": _quotient,
    **dict.fromkeys(("slice_backward", "select_backward"), _fixed(Bound(first=1.0))),
    **dict.fromkeys(("neg", "abs", "relu", "silu", "gelu", "_to_copy", "threshold_backward"), _fixed(Bound(first=1.0))),
    **dict.fromkeys(("tanh", "sigmoid", "sin", "cos", "_softmax"), _fixed(Bound(constant=1.0))),
    "silu_backward": _fixed(Bound(first=1.2)),
    "_log_softmax": _fixed(Bound(constant=50.0, first=2.0)),
}


@functools.lru_cache(maxsize=1024)
def bound_of(op: str, tensors: int, scalars: Sequence[float]) -> Bound | None:
    return BOUNDS[op](tensors, scalars) if all(abs(each) < _LARGEST_SCALAR for each in scalars) else None


def may_overflow_variance(operand: Value) -> bool:
    """A kernel that merges partial variances may multiply a square by two counts."""
    narrow = operand.format is not None and operand.format.max < 1e300
    return narrow and operand.finite and operand.max_abs * operand.size > VARIANCE_OVERFLOW
