"""What can make an op whose values are all finite worth a record. The native hook tests the same conditions."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsan._trace.bounds import may_overflow_variance
from tensorsan._trace.thresholds import LEAST_POWER_OF_TWO_LOSS_SCALE
from tensorsan._trace.values import DATA, Value

LONE_NUMBER = 1
"""It has an operand, and its result is a single number."""
NARROW_RESULT = 2
"""A result in a narrow format holds a zero or the format's largest value, which may be due to rounding."""
HUGE_OPERAND = 4
"""The squares of its first operand may overflow."""
SCALED_NUMBER = 8
"""Its result is a single number, and an operand is a constant that is large enough to be a loss scale."""


def holds(interests: int, inputs: Sequence[Value], outputs: Sequence[Value], scalars: Sequence[float]) -> bool:
    if interests & HUGE_OPERAND and may_overflow_variance(inputs[0]):
        return True
    if interests & LONE_NUMBER and inputs and outputs and outputs[0].size == 1:
        return True
    if interests & SCALED_NUMBER and inputs and outputs and outputs[0].size == 1:
        constants = (*scalars, *(each.max_abs for each in inputs if each.basis != DATA and each.format))
        return max(constants, default=0.0) >= LEAST_POWER_OF_TWO_LOSS_SCALE
    return bool(interests & NARROW_RESULT) and any(map(_may_have_rounded_away, outputs))


def _may_have_rounded_away(output: Value) -> bool:
    return output.is_narrow and (output.may_hold_zero or output.counts.at_max > 0)
