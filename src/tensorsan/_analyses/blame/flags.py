"""Follows an accidental value into the booleans and indices that were worked out from it.

`x > 0` and `isnan(x)` do no harm by themselves: they are also how a program gets rid of a NaN. So their results carry
a flag, and it is what happens to those that counts.
"""

from __future__ import annotations

import math

from tensorsan._analyses.blame.shadows import ShadowOp
from tensorsan._analyses.blame.taints import ChainLink, Flag
from tensorsan._trace.ops import Role
from tensorsan._trace.values import INF, NAN, NEGINF

_MOST_FLAGS = 4


def pass_on(op: ShadowOp) -> list[Flag]:
    """Flag the op's integer and boolean outputs. Returns the decisions of a NaN that its other outputs rest on."""
    carried = [flag for value in op.inputs for flag in value.flags]
    if not carried and all(output.format for output in op.outputs):
        return []
    # `~isnan(x) & (x > 0)` has dealt with the NaN, and so has `where(x > 0, x, 0)`.
    handled = {id(flag.taint.birth) for flag in carried if flag.alarm is not None}
    handled |= {id(taint.birth) for value in op.inputs for taint in value.taints}
    carried = [flag for flag in carried if flag.alarm is not None or id(flag.taint.birth) not in handled]
    if op.rule.negates:
        carried = [flag if flag.alarm is None else flag._replace(alarm=not flag.alarm) for flag in carried]
    for output in op.outputs:
        if output.format is None:
            output.flags = tuple(_raised(op) + carried)[:_MOST_FLAGS]
    if op.when.phase == "backward" or not any(output.format for output in op.outputs):
        return []
    return [flag for flag in carried if flag.alarm is None]


def _raised(op: ShadowOp) -> list[Flag]:
    rule = op.rule
    alarm: bool | None
    if rule.role is Role.TEST and (kinds := _tested_kinds(op)):
        alarm, operands = rule.name != "eq", op.inputs[:1]
        if kinds & INF and rule.name in ("eq", "ne"):
            alarm = not alarm
    elif rule.ranks or not any(output.format for output in op.outputs):
        kinds, alarm, operands = NAN | _tied_winners(op), None, op.inputs
    else:
        return []
    return [
        Flag(taint, ChainLink(op.name, op.place, op.when, value.census()), alarm, rule.compares)
        for value in operands
        # A test of marked values raises no alarm. It is followed to recognise a count of what is not missing.
        for taint in [each for each in value.taints if each.kinds & kinds and (each.reportable or alarm is not None)][
            :1
        ]
    ]


def _tied_winners(op: ShadowOp) -> int:
    """Scores that overflowed are all equal, so a choice among them is lost. A sort may only be putting them last."""
    if not (op.rule.prefers and op.inputs):
        return 0
    chosen = sum(output.kinds for output in op.outputs[:1] if output.format)
    counts = op.inputs[0].counts
    winners = counts.neginf if op.rule.prefers == NEGINF else counts.posinf
    return chosen & op.rule.prefers if winners > 1 else 0


def _tested_kinds(op: ShadowOp) -> int:
    if op.rule.tests_for:
        return op.rule.tests_for
    if any(math.isinf(scalar) for scalar in op.scalars):
        return INF
    # `x != x` is how isfinite and many programs ask for NaN.
    same = len(op.inputs) == 2 and op.inputs[0].counts == op.inputs[1].counts
    return NAN if same else 0
