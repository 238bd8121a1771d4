"""Whether an overflow that an op turned back into a finite number has changed the answer."""

from __future__ import annotations

from tensorsan._origin.causes import OVERFLOWS, divides_by_tensor
from tensorsan._origin.strands import Strand
from tensorsan._origin.tape import INF, Event, Value


def harmful(event: Event) -> Strand | None:
    """The overflow that this op absorbs with a wrong result, if any.

    Ops that level off, such as tanh, give the right answer for Inf, and so does every op for a pole, whose true value
    is infinite. That leaves dividing by an overflow, and clamping one.
    """
    rule = event.rule
    if not event.outputs or not event.inputs or event.outputs[0].format is None:
        return None
    output = event.outputs[0]
    assert output.format is not None
    if rule.clamps and output.max_abs > output.format.max / 2:
        lost = (s for value in event.inputs for s in _overflows(value) if s.kinds & INF & ~output.kinds)
        return next((strand for strand in lost if not strand.birth.masklike), None)
    inverts = rule.power and any(exponent < 0 for exponent in event.scalars)
    if not inverts and not divides_by_tensor(event):
        return None
    divisor = event.inputs[-1]
    for strand in _overflows(divisor):
        if strand.birth.rule.steep:
            continue
        if strand.rooted or strand.birth.rule.root or rule.root or any(-1 < s < 0 for s in event.scalars if inverts):
            return strand
        # The quotient came out as 0. Dividing by the largest finite value shows how much it could have been.
        numerator = event.inputs[-2].max_abs if len(event.inputs) > 1 and event.inputs[-2].format else 1.0
        limit = (strand.birth.act.sample.format or output.format).max
        if numerator / limit > output.format.eps * output.max_abs:
            return strand
    return None


def _overflows(value: Value) -> list[Strand]:
    return [s for s in value.strands if s.armed and s.kinds & INF and s.birth.cause in OVERFLOWS]
