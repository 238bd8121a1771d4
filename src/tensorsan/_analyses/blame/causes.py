"""Why a value was born, from the op's result in float64 and from the censuses of its operands."""

from __future__ import annotations

import math

from tensorsan._analyses.blame.taints import ChainLink
from tensorsan._trace.ops import Role
from tensorsan._trace.values import NAN, Event, Value

OVERFLOWS = frozenset({"overflow", "cast_overflow"})


def cause_of(event: Event, output: Value, kinds: int, wide: int | None) -> str:
    """The cause of non-finite values that no operand passed on. `wide` is the first one's kind in float64."""
    rule = event.rule
    if rule.role is Role.OPAQUE:
        return "unseen_kernel"
    assert output.format is not None
    largest = max(_magnitudes(event), default=0.0)
    if rule.casts or (rule.role is Role.MOVE and largest > output.format.max):
        return "cast_overflow" if largest > output.format.max or wide == 0 else "unknown"
    guess = _cause_by_counts(event, output, kinds, largest)
    if wide == 0:
        # A mask that stands in for -Inf closes a row only in the narrow format.
        return guess if guess == "masked_row" else "overflow"
    # Even float64 is too narrow for an exponential, and for operands that are float64 already.
    too_narrow = rule.exponential or rule.power or output.format.max > 1e300
    if wide is None or guess not in ("overflow", "unknown") or too_narrow:
        return guess
    if event.when.derivative:
        return "singular_derivative"
    return "domain_error" if wide == NAN and not rule.divides else "division_by_zero"


def _cause_by_counts(event: Event, output: Value, kinds: int, largest: float) -> str:
    """Tells the ways of being undefined apart. Where the operands are gone, it also has to tell an overflow."""
    rule = event.rule
    assert output.format is not None
    if kinds & NAN and _has_no_terms(event, output):
        return "empty_reduction"
    if rule.normalises and kinds & NAN:
        return "division_by_zero"
    pole = pole_operand(event)
    if pole is not None and pole.lost_epsilon:
        return "epsilon_underflow"
    # A logarithm or a root makes Inf of a zero and NaN of a negative number; a division makes both of a zero.
    at_pole = (pole is not None or _divides_by_scalar_zero(event)) and not (rule.domain and kinds & NAN)
    if at_pole or (rule.domain and (kinds & NAN or not rule.power)):
        if event.when.derivative:
            return "singular_derivative"
        return "division_by_zero" if at_pole or (rule.elementwise and not kinds & NAN) else "domain_error"
    if rule.softmax and kinds & NAN and any(_is_mask(value) for value in event.inputs):
        return "masked_row"
    if rule.exponential or rule.power or rule.divides or _can_reach(event, largest, output.format.max):
        return "overflow"
    return "unknown"


def divides_by_tensor(event: Event) -> bool:
    """Whether the op's last operand is a divisor."""
    return event.rule.divides and not _divides_by_scalar(event)


def pole_operand(event: Event) -> Value | None:
    """The operand whose zeros are poles of the op, if it has any zeros."""
    rule = event.rule
    if divides_by_tensor(event):
        operand = event.inputs[-1]
    elif rule.logarithm or (rule.power and not any(exponent >= 0 for exponent in event.scalars)):
        operand = event.inputs[0]
    else:
        return None
    return operand if operand.may_hold_zero else None


def upstream(event: Event, cause: str) -> tuple[ChainLink, ...]:
    """The op that lost the epsilon, or made the zero or the empty operand, if that was on another line."""
    if cause == "empty_reduction":
        operand, what = next((value for value in event.inputs if not value.size), None), "made the empty operand"
    elif cause in ("division_by_zero", "epsilon_underflow"):
        operand, what = pole_operand(event), "made the operand that holds the zero"
    else:
        return ()
    if operand is None or operand.format is None:
        return ()
    place = operand.place
    if operand.lost_epsilon:
        epsilon, place = operand.lost_epsilon
        what = f"its epsilon, {epsilon:g}, is 0 in {operand.format.name}"
    elif place is None or (place.line, place.node) == (event.place.line, event.place.node):
        return ()
    return (ChainLink("", place, event.when, operand.sample(), what, "wrote"),)


def note_epsilon(event: Event, output: Value) -> None:
    """Remember an epsilon that is too small for the output's format, for as long as the zeros that it let through."""
    assert output.format is not None
    if not output.may_hold_zero:
        return
    if event.rule.floors:
        for scalar in event.scalars:
            if 0 < scalar <= output.format.smallest_subnormal / 2:
                output.lost_epsilon = scalar, event.place
    elif event.inputs:
        output.lost_epsilon = event.inputs[0].lost_epsilon


def _is_mask(value: Value) -> bool:
    """Attention kernels that take no -Inf are given a mask of zeros and the least float16 or bfloat16."""
    if value.format is None or value.counts[3] <= 0:
        return False
    return value.max_abs in (65504, 65536, value.format.max)


def _divides_by_scalar(event: Event) -> bool:
    return event.rule.symbol == "/" and len(event.inputs) < 2


def _divides_by_scalar_zero(event: Event) -> bool:
    return _divides_by_scalar(event) and 0 in event.scalars


def _has_no_terms(event: Event, output: Value) -> bool:
    if any(value.format and not value.size for value in event.inputs):
        return True
    assert output.format is not None
    largest = max((value.max_abs for value in event.inputs if value.format), default=0.0)
    return event.rule.counts_terms and largest < math.sqrt(output.format.max) * 2**8


def _magnitudes(event: Event) -> list[float]:
    return [value.max_abs for value in event.inputs] + [abs(s) for s in event.scalars if math.isfinite(s)]


def _can_reach(event: Event, largest: float, limit: float) -> bool:
    """Whether sums of products of these operands can get to the limit at all."""
    if event.rule.role is Role.MOVE and not event.inputs:
        return False
    terms = 1 if event.rule.elementwise else max((value.size for value in event.inputs), default=1)
    largest = max(largest, 1.0) * 2
    # Fused ops also divide by small statistics, so allow one factor more than a product has.
    return largest * largest * largest * terms >= limit
