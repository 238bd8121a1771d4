"""What can make an op whose values are all finite worth a record. The native hook tests the same conditions."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsan._trace.bounds import may_overflow_variance
from tensorsan._trace.values import Value

LONE_NUMBER = 1
"""It has an operand, and its result is a single number."""
NARROW_RESULT = 2
"""A result in a narrow format holds a zero or the format's largest value, which may be due to rounding."""
HUGE_OPERAND = 4
"""The squares of its first operand may overflow."""


def holds(interests: int, inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
    if interests & HUGE_OPERAND and may_overflow_variance(inputs[0]):
        return True
    if interests & LONE_NUMBER and inputs and outputs and outputs[0].size == 1:
        return True
    return bool(interests & NARROW_RESULT) and any(map(_may_have_rounded_away, outputs))


def _may_have_rounded_away(output: Value) -> bool:
    return output.is_narrow and (output.may_hold_zero or output.counts.at_max > 0)
