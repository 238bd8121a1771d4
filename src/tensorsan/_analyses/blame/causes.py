"""Why a value was born, from the op's result in float64 and from the censuses of its operands."""

from __future__ import annotations

import math

from tensorsan._analyses.blame.shadows import Shadow, ShadowOp
from tensorsan._analyses.blame.taints import ChainLink
from tensorsan._trace.ops import Role
from tensorsan._trace.values import NAN

OVERFLOWS = frozenset({"overflow", "cast_overflow"})


def cause_of(op: ShadowOp, output: Shadow, kinds: int, wide: int | None) -> str:
    """The cause of non-finite values that no operand passed on. `wide` is the first one's kind in float64."""
    rule = op.rule
    if rule.role is Role.OPAQUE:
        return "unseen_kernel"
    assert output.format is not None
    largest = max(_magnitudes(op), default=0.0)
    if rule.casts or (rule.role is Role.MOVE and largest > output.format.max):
        return "cast_overflow" if largest > output.format.max or wide == 0 else "unknown"
    guess = _cause_by_counts(op, output, kinds, largest)
    if wide == 0:
        # A mask that stands in for -Inf closes a row only in the narrow format.
        return guess if guess == "masked_row" else "overflow"
    # Even float64 is too narrow for an exponential, and for operands that are float64 already.
    too_narrow = rule.exponential or rule.power or output.format.max > 1e300
    if wide is None or guess not in ("overflow", "unknown") or too_narrow:
        return guess
    if op.when.derivative:
        return "singular_derivative"
    return "domain_error" if wide == NAN and not rule.divides else "division_by_zero"


def _cause_by_counts(op: ShadowOp, output: Shadow, kinds: int, largest: float) -> str:
    """Tells the ways of being undefined apart. Where the operands are gone, it also has to tell an overflow."""
    rule = op.rule
    assert output.format is not None
    if kinds & NAN and _has_no_terms(op, output):
        return "empty_reduction"
    if rule.normalises and kinds & NAN:
        return "division_by_zero"
    divisor = zero_divisor(op)
    if divisor is not None and divisor.lost_epsilon:
        return "epsilon_underflow"
    # A logarithm or a root makes Inf of a zero and NaN of a negative number; a division makes both of a zero.
    by_zero = (divisor is not None or _divides_by_scalar_zero(op)) and not (rule.domain and kinds & NAN)
    if by_zero or (rule.domain and (kinds & NAN or not rule.power)):
        if op.when.derivative:
            return "singular_derivative"
        return "division_by_zero" if by_zero or (rule.elementwise and not kinds & NAN) else "domain_error"
    if rule.softmax and kinds & NAN and any(_is_mask(value) for value in op.inputs):
        return "masked_row"
    if rule.exponential or rule.power or rule.divides or _can_reach(op, largest, output.format.max):
        return "overflow"
    return "unknown"


def divides_by_tensor(op: ShadowOp) -> bool:
    """Whether the op's last operand is a divisor."""
    return op.rule.divides and not _divides_by_scalar(op)


def zero_divisor(op: ShadowOp) -> Shadow | None:
    """The operand at whose zeros the op is infinite, if it has any zeros."""
    rule = op.rule
    if divides_by_tensor(op):
        operand = op.inputs[-1]
    elif rule.logarithm or (rule.power and not any(exponent >= 0 for exponent in op.scalars)):
        operand = op.inputs[0]
    else:
        return None
    return operand if operand.may_hold_zero else None


def upstream(op: ShadowOp, cause: str) -> tuple[ChainLink, ...]:
    """The op that lost the epsilon, or made the zero or the empty operand, if that was on another line."""
    if cause == "empty_reduction":
        operand, what = next((value for value in op.inputs if not value.size), None), "made the empty operand"
    elif cause in ("division_by_zero", "epsilon_underflow"):
        operand, what = zero_divisor(op), "made the operand that holds the zero"
    else:
        return ()
    if operand is None or operand.format is None:
        return ()
    place = operand.place
    if operand.lost_epsilon:
        what, place = "added the epsilon", operand.lost_epsilon[1]
    if place is None or (place.line, place.node) == (op.place.line, op.place.node):
        return ()
    return (ChainLink("", place, op.when, operand.census(), what, "wrote"),)


def note_epsilon(op: ShadowOp, output: Shadow) -> None:
    """Remember an epsilon that is too small for the output's format, for as long as the zeros that it let through."""
    assert output.format is not None
    if not output.may_hold_zero:
        return
    if op.rule.floors:
        for scalar in op.scalars:
            if 0 < scalar <= output.format.smallest_subnormal / 2:
                output.lost_epsilon = scalar, op.place
    elif op.inputs:
        output.lost_epsilon = op.inputs[0].lost_epsilon


def _is_mask(value: Shadow) -> bool:
    """Attention kernels that take no -Inf are given a mask of zeros and the least float16 or bfloat16."""
    if value.format is None or value.counts.zero <= 0:
        return False
    return value.max_abs in (65504, 65536, value.format.max)


def _divides_by_scalar(op: ShadowOp) -> bool:
    return op.rule.symbol == "/" and len(op.inputs) < 2


def _divides_by_scalar_zero(op: ShadowOp) -> bool:
    return _divides_by_scalar(op) and 0 in op.scalars


def _has_no_terms(op: ShadowOp, output: Shadow) -> bool:
    if any(value.format and not value.size for value in op.inputs):
        return True
    assert output.format is not None
    largest = max((value.max_abs for value in op.inputs if value.format), default=0.0)
    return op.rule.counts_terms and largest < math.sqrt(output.format.max) * 2**8


def _magnitudes(op: ShadowOp) -> list[float]:
    return [value.max_abs for value in op.inputs] + [abs(s) for s in op.scalars if math.isfinite(s)]


def _can_reach(op: ShadowOp, largest: float, limit: float) -> bool:
    """Whether sums of products of these operands can get to the limit at all."""
    if op.rule.role is Role.MOVE and not op.inputs:
        return False
    terms = 1 if op.rule.elementwise else max((value.size for value in op.inputs), default=1)
    largest = max(largest, 1.0) * 2
    # Fused ops also divide by small statistics, so allow one factor more than a product has.
    return largest * largest * largest * terms >= limit
