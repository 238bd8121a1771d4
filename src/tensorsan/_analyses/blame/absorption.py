"""Whether an overflow that an op turned back into a finite number has changed the answer."""

from __future__ import annotations

from tensorsan._analyses.blame import wider
from tensorsan._analyses.blame.causes import OVERFLOWS, divides_by_tensor
from tensorsan._analyses.blame.shadows import Shadow, ShadowOp
from tensorsan._analyses.blame.taints import Taint
from tensorsan._trace.values import INF


def harmful(op: ShadowOp) -> Taint | None:
    """The overflow that this op absorbs with a wrong result, if any.

    The result is compared with the one in float64. Without the operands, only dividing and clamping can be judged.
    """
    if not op.outputs or not op.inputs or op.outputs[0].format is None:
        return None
    if lost := _clamped(op):
        return lost
    suspect = _divided_by(op)
    # A norm is judged row by row, so its error counts even if it is small beside another row's result.
    if suspect and _is_rooted(op, suspect):
        return suspect
    followed = [taint for value in op.inputs if value.wide is not None for taint in true_value_matters(value)]
    if followed and not op.rule.scrubs:
        wrong = wider.differs(op, 0, followed[0].birth.link.census.format or op.outputs[0].format)
        if wrong is not None:
            return followed[0] if wrong else None
    return suspect


def undecided(op: ShadowOp) -> Taint | None:
    """An overflow that this op levels off, as `exp(-x)` does, where its true value is not known."""
    if op.rule.saturates and op.outputs and op.outputs[0].finite and op.inputs[0].wide is None:
        return next((s for s in true_value_matters(op.inputs[0]) if not s.birth.rule.exponential), None)
    return None


def true_value_matters(value: Shadow) -> list[Taint]:
    """Not for a mask, nor for a step that the loss scaler skips."""
    return [s for s in _overflows(value) if not (s.birth.masklike or s.birth.scaled)]


def _clamped(op: ShadowOp) -> Taint | None:
    output = op.outputs[0]
    assert output.format is not None
    if not op.rule.clamps or output.max_abs <= output.format.max / 2:
        return None
    lost = (s for value in op.inputs for s in _overflows(value) if s.kinds & INF & ~output.kinds)
    return next((taint for taint in lost if not taint.birth.masklike), None)


def _divided_by(op: ShadowOp) -> Taint | None:
    output = op.outputs[0]
    assert output.format is not None
    if not (divides_by_tensor(op) or (op.rule.power and any(exponent < 0 for exponent in op.scalars))):
        return None
    # JAX lists a constant exponent among the inputs.
    *numerators, divisor = op.inputs[:1] if op.rule.power else op.inputs
    # Where the numerator is NaN or Inf too, no finite number comes out.
    for taint in _overflows(divisor) if output.finite or output.may_hold_zero else ():
        # The quotient came out as 0. Dividing by the largest finite value shows how much it could have been.
        numerator = numerators[-1].max_abs if numerators and numerators[-1].format else 1.0
        limit = (taint.birth.link.census.format or output.format).max
        matters = _is_rooted(op, taint) or numerator / limit > output.format.eps * output.max_abs
        if matters and not taint.birth.rule.exponential:
            return taint
    return None


def _is_rooted(op: ShadowOp, taint: Taint) -> bool:
    takes_root = op.rule.root or (op.rule.power and any(-1 < exponent < 0 for exponent in op.scalars))
    return taint.rooted or taint.birth.rule.root or takes_root


def _overflows(value: Shadow) -> list[Taint]:
    return [s for s in value.taints if s.reportable and s.kinds & INF and s.birth.cause in OVERFLOWS]
