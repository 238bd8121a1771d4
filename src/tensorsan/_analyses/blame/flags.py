"""Follows an accidental value into the booleans and indices that were worked out from it.

`x > 0` and `isnan(x)` do no harm by themselves: they are also how a program gets rid of a NaN. So their results carry
a flag, and it is what happens to those that counts.
"""

from __future__ import annotations

import math

from tensorsan._analyses.blame.taints import ChainLink, Flag
from tensorsan._trace.ops import Role
from tensorsan._trace.values import INF, NAN, NEGINF, POSINF, Event

_MOST_FLAGS = 4
_TESTED = {"isnan": NAN, "isinf": INF, "isposinf": POSINF, "isneginf": NEGINF}


def pass_on(event: Event) -> list[Flag]:
    """Flag the op's integer and boolean outputs. Returns the decisions of a NaN that its other outputs rest on."""
    carried = [flag for value in event.inputs for flag in value.flags]
    # `~isnan(x) & (x > 0)` has dealt with the NaN, and so has `where(x > 0, x, 0)`.
    handled = {id(flag.taint.birth) for flag in carried if flag.alarm is not None}
    handled |= {id(taint.birth) for value in event.inputs for taint in value.taints}
    carried = [flag for flag in carried if flag.alarm is not None or id(flag.taint.birth) not in handled]
    if event.rule.negates:
        carried = [flag if flag.alarm is None else flag._replace(alarm=not flag.alarm) for flag in carried]
    for output in event.outputs:
        if output.format is None:
            output.flags = tuple(_raised(event) + carried)[:_MOST_FLAGS]
    if event.when.phase == "backward" or not any(output.format for output in event.outputs):
        return []
    return [flag for flag in carried if flag.alarm is None]


def _raised(event: Event) -> list[Flag]:
    rule = event.rule
    alarm: bool | None
    if rule.role is Role.TEST and (kinds := _tested_kinds(event)):
        alarm, operands = rule.name != "eq", event.inputs[:1]
        if kinds & INF and rule.name in ("eq", "ne"):
            alarm = not alarm
    elif rule.ranks or not any(output.format for output in event.outputs):
        kinds, alarm, operands = NAN | _tied_winners(event), None, event.inputs
    else:
        return []
    return [
        Flag(taint, ChainLink(event.op, event.place, event.when, value.sample()), alarm, rule.compares)
        for value in operands
        # A test of marked values raises no alarm. It is followed to recognise a count of what is not missing.
        for taint in [each for each in value.taints if each.kinds & kinds and (each.reportable or alarm is not None)][
            :1
        ]
    ]


def _tied_winners(event: Event) -> int:
    """Scores that overflowed are all equal, so a choice among them is lost. A sort may only be putting them last."""
    if event.rule.name not in ("topk", "max", "min") or not event.inputs:
        return 0
    chosen = sum(output.kinds for output in event.outputs[:1] if output.format)
    _, posinf, neginf = event.inputs[0].counts[:3]
    return chosen & (NEGINF * (neginf > 1) if event.rule.name == "min" else POSINF * (posinf > 1))


def _tested_kinds(event: Event) -> int:
    if event.rule.name in _TESTED:
        return _TESTED[event.rule.name]
    if any(math.isinf(scalar) for scalar in event.scalars):
        return INF
    # `x != x` is how isfinite and many programs ask for NaN.
    same = len(event.inputs) == 2 and event.inputs[0].counts == event.inputs[1].counts
    return NAN if same else 0
